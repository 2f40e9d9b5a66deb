//! CUDA graphs: one launch in place of the hundreds in a decoding step.

use anyhow::{Context, Result};
use candle_core::cuda::cudarc::driver::{CudaGraph, sys};
use candle_core::{CudaDevice, Tensor};

use crate::gpu::Recording;

pub struct Graph {
    graph: Option<CudaGraph>,
    /// Where replays write. What a graph allocates itself, it also frees.
    result: Option<Tensor>,
    device: CudaDevice,
}

impl Graph {
    pub fn new(device: &CudaDevice) -> Self {
        Self { graph: None, result: None, device: device.clone() }
    }

    fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
        let stream = self.device.cuda_stream();
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let recorded = work();
        // Even after an error, or the stream would stay unusable.
        let graph = stream.end_capture(sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        recorded?;
        graph?.context("nothing was recorded")
    }
}

impl Recording for Graph {
    fn run(&mut self, work: &mut dyn FnMut() -> Result<Tensor>) -> Result<Tensor> {
        // candle uploads the strides of a view, and a graph cannot. With this it keeps those of the first run.
        let _strides = self.device.enable_cuda_graph_htod_cache();
        let Some(result) = &self.result else {
            // That run also uploads the indices, and loads every kernel, the one that copies the result too.
            let first = work()?;
            let result = self.result.insert(first.zeros_like()?);
            return Ok(result.slice_set(&first, 0, 0).map(|()| result.clone())?);
        };
        let graph = match self.graph.take() {
            Some(graph) => graph,
            None => self
                .capture(|| Ok(result.slice_set(&work()?, 0, 0)?))
                .context("cannot record a CUDA graph; gpu.graphs=false does without")?,
        };
        self.graph.insert(graph).launch()?;
        Ok(result.clone())
    }
}
