//! CUDA graphs: one launch in place of the hundreds in a decoding step.

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use candle_core::cuda::cudarc::driver::{CudaGraph, sys};

use super::batch::Uploaded;
use super::{Cuda, decode};
use crate::decode::Graph;
use crate::{DecodeBatch, Op};

struct Recorded {
    graph: CudaGraph,
    /// The graph holds addresses within these.
    _ops: Vec<Op>,
    words: Tensor,
}

// SAFETY: a graph may be used from any thread, one at a time, and this is not `Sync`.
unsafe impl Send for Recorded {}

pub fn record(cuda: &Cuda, ops: &[Op], batch: &DecodeBatch) -> Result<Box<dyn Graph>> {
    let run = || ops.iter().try_for_each(|op| decode::run(cuda, op, batch));
    // A kernel is loaded at its first launch, which may not be recorded.
    run()?;
    cuda.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let recorded = run();
    // Even after an error, or the stream would stay unusable. The flag is for allocations, of which there are none.
    let graph = cuda.stream.end_capture(sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    recorded?;
    let words = Uploaded::of(cuda, batch)?.words.clone();
    Ok(Box::new(Recorded { graph: graph?.context("nothing was recorded")?, _ops: ops.into(), words }))
}

impl Graph for Recorded {
    fn launch(&self, batch: &DecodeBatch) -> Result<()> {
        let own = batch.uploaded.get().and_then(|own| own.downcast_ref::<Uploaded>());
        ensure!(own.is_some_and(|own| own.words.id() == self.words.id()), "this is another batch");
        Ok(self.graph.launch()?)
    }
}
