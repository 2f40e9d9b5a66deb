//! CUDA graph capture, which replaces the hundreds of launches in a decode step with one.

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use candle_core::cuda::cudarc::driver::{CudaGraph, sys};

use super::batch::DeviceBatch;
use super::{Cuda, decode};
use crate::decode::Graph;
use crate::{DecodeBatch, Op};

struct CapturedGraph {
    graph: CudaGraph,
    /// The graph holds addresses within the tensors of these operations, so they are kept alive.
    _ops: Vec<Op>,
    /// The device buffer of the batch that the graph reads.
    words: Tensor,
}

// SAFETY: a graph may be used from any thread, but from only one at a time. This type is not `Sync`.
unsafe impl Send for CapturedGraph {}

/// Runs `ops` once, and then captures them as a CUDA graph.
pub fn record(cuda: &Cuda, ops: &[Op], batch: &DecodeBatch) -> Result<Box<dyn Graph>> {
    let run = || ops.iter().try_for_each(|op| decode::run(cuda, op, batch));
    // A kernel is loaded at its first launch, which is not allowed during capture.
    run()?;
    cuda.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let captured = run();
    // The capture must end even after an error, or the stream would stay unusable. The flag has no effect, because the
    // graph allocates nothing.
    let graph = cuda.stream.end_capture(sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    captured?;
    let words = DeviceBatch::of(cuda, batch)?.words.clone();
    Ok(Box::new(CapturedGraph { graph: graph?.context("nothing was recorded")?, _ops: ops.into(), words }))
}

impl Graph for CapturedGraph {
    fn launch(&self, batch: &DecodeBatch) -> Result<()> {
        let uploaded = batch.uploaded.get().and_then(|uploaded| uploaded.downcast_ref::<DeviceBatch>());
        let is_same_batch = uploaded.is_some_and(|uploaded| uploaded.words.id() == self.words.id());
        ensure!(is_same_batch, "the CUDA graph was captured for another batch");
        Ok(self.graph.launch()?)
    }
}
