//! A decoding step that is launched as a whole.

use anyhow::{Context, Result, ensure};

use super::{DecodeBatch, Op};
use crate::Kernels;

pub trait Graph: Send {
    /// With the batch that it was recorded with, whose rows alone have changed.
    fn launch(&self, batch: &DecodeBatch) -> Result<()>;
}

/// One graph; or, where some operations take their references, a graph for each run of the others.
pub struct Recording(Vec<Stage>);

enum Stage {
    Graph(Box<dyn Graph>),
    Eager(Vec<Op>),
}

impl Recording {
    /// For this `batch` alone, which must have no rows now.
    pub fn new(kernels: &dyn Kernels, ops: &[Op], batch: &DecodeBatch) -> Result<Self> {
        ensure!(batch.rows.is_empty(), "a step is recorded with no rows");
        let can_record = |op: &Op| kernels.can_record(op, batch.heads);
        let stage = |ops: &[Op]| match kernels.gpu().filter(|_| can_record(&ops[0])) {
            Some(gpu) => gpu.record(ops, batch).map(Stage::Graph),
            None => Ok(Stage::Eager(ops.into())),
        };
        let stages: Result<_> = ops.chunk_by(|a, b| can_record(a) == can_record(b)).map(stage).collect();
        stages.map(Self).context("cannot record a CUDA graph; gpu.graphs=false does without")
    }

    pub fn replay(&self, kernels: &dyn Kernels, batch: &DecodeBatch) -> Result<()> {
        self.0.iter().try_for_each(|stage| match stage {
            Stage::Graph(graph) => graph.launch(batch),
            Stage::Eager(ops) => Ok(ops.iter().try_for_each(|op| kernels.decode(op, batch))?),
        })
    }
}
