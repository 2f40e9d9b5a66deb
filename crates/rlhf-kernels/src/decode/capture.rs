//! A decode step that has been captured in CUDA graphs.

use anyhow::{Context, Result, ensure};

use super::{DecodeBatch, Op};
use crate::Kernels;

/// One CUDA graph.
pub trait Graph: Send {
    /// `batch` must be the one that the graph was captured with. Only its contents may have changed.
    fn launch(&self, batch: &DecodeBatch) -> Result<()>;
}

/// A captured decode step. It is normally one graph. Operations that cannot be captured run eagerly, and each stretch
/// of operations between them gets its own graph.
pub struct CapturedStep(Vec<Stage>);

enum Stage {
    Graph(Box<dyn Graph>),
    Eager(Vec<Op>),
}

impl CapturedStep {
    /// Captures `ops` for use with this `batch` only. The batch must be empty during the capture.
    pub fn new(kernels: &dyn Kernels, ops: &[Op], batch: &DecodeBatch) -> Result<Self> {
        ensure!(batch.rows.is_empty(), "a decode step must be captured with an empty batch");
        let is_capturable = |op: &Op| kernels.can_capture(op, batch);
        let mut stages = Vec::new();
        for ops in ops.chunk_by(|a, b| is_capturable(a) == is_capturable(b)) {
            stages.push(match kernels.gpu() {
                Some(gpu) if is_capturable(&ops[0]) => Stage::Graph(
                    gpu.capture(ops, batch)
                        .context("cannot capture a CUDA graph; set gpu.graphs=false to decode without graphs")?,
                ),
                _ => Stage::Eager(ops.into()),
            });
        }
        Ok(Self(stages))
    }

    pub fn replay(&self, kernels: &dyn Kernels, batch: &DecodeBatch) -> Result<()> {
        for stage in &self.0 {
            match stage {
                Stage::Graph(graph) => graph.launch(batch)?,
                Stage::Eager(ops) => {
                    for op in ops {
                        kernels.decode(op, batch)?;
                    }
                }
            }
        }
        Ok(())
    }
}
