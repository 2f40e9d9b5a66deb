//! A model's parameters, and where they are stored: in which precision, on which device and on which rank. They have
//! transformers' names and layouts, except for the [experts](form). Layers refer to them by [`ParamId`].
//!
//! A rank's *partition* of a parameter is what tensor and expert parallelism leave it. FSDP and ZeRO then cut that
//! partition into *shards*.

mod balance;
pub mod form;
mod gradients;
pub mod init;
pub mod layout;
pub mod partition;
pub mod shard;
mod walk;
mod working;

use std::sync::{Arc, Mutex};

use anyhow::Result;
use candle_core::Tensor;
use rlhf_core::Sharded;
use rlhf_kernels::{Kernels, Quantization, Weight};

pub use self::balance::ExpertLoad;
pub use self::gradients::Gradients;
pub(crate) use self::init::{Init, ParamPlacement, ParamSpec};
pub(crate) use self::layout::{ParamLayout, ParamSplit};
pub(crate) use self::partition::AxisPartition;
pub(crate) use self::walk::Activity;
pub use self::walk::Hold;
use self::working::WorkingCopies;
use crate::ranks::Ranks;

/// An index into a model's parameters. Tied weights use one index twice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ParamId(pub usize);

#[derive(Clone, Debug)]
pub struct Parameter {
    pub name: String,
    /// This rank's partition, or its shard of that. It is on the host if the weights are offloaded, and is only ever
    /// changed in place.
    ///
    /// It is float32, except that a frozen matrix is stored in the format that the kernels read. For a quantized matrix
    /// this is only the [storage](Weight::storage) of its [`Weight`].
    pub value: Tensor,
    pub trainable: bool,
}

pub(crate) struct ParamStore {
    pub all: Vec<Parameter>,
    /// How each parameter is divided among the ranks.
    pub places: Vec<ParamLayout>,
    /// For each parameter, its values and scales if it is quantized.
    quantized: Vec<Option<Weight>>,
    /// The parameters of each *unit*, which are gathered and reduced together, as in FSDP. Each block is a unit, and
    /// the last unit has everything outside the blocks.
    pub units: Vec<Vec<usize>>,
    /// For each block, the groups of matrices that a decode step can multiply in one fused GEMM.
    pub fusable: Vec<Vec<Vec<ParamId>>>,
    pub kernels: Arc<dyn Kernels>,
    pub ranks: Ranks,
    /// Whether the weights are kept in host memory while the model is not in use.
    pub offload: bool,
    pub hold: Hold,
    /// Whether this is the copy of the model that samples asynchronous rollouts.
    pub is_replica: bool,
    working: Mutex<WorkingCopies>,
}

impl ParamStore {
    /// Returns the index of the unit outside the blocks, which is also the number of blocks.
    fn outer_unit(&self) -> usize {
        self.units.len() - 1
    }

    pub fn trainable(&self) -> impl Iterator<Item = &Parameter> {
        self.all.iter().filter(|parameter| parameter.trainable)
    }

    pub fn trainable_places(&self) -> impl Iterator<Item = (&Parameter, &ParamLayout)> {
        self.all.iter().zip(&self.places).filter(|(parameter, _)| parameter.trainable)
    }

    /// Whether `what` is sharded among data-parallel ranks.
    pub fn is_sharded(&self, what: Sharded) -> bool {
        self.ranks.dense_sharding.is_sharded(what)
    }

    /// Returns one parameter's full tensor on the host, after gathering or dequantizing it.
    pub fn full_tensor(&self, ParamId(index): ParamId) -> Result<Tensor> {
        match &self.quantized[index] {
            Some(weight) => Ok(weight.to_dense()?),
            None => self.places[index].gather(&self.all[index].value),
        }
    }

    /// Returns the format of the quantized matrices, if there are any.
    pub fn quantization(&self) -> Option<Quantization> {
        self.quantized.iter().flatten().find_map(Weight::quantization)
    }

    pub fn is_quantized(&self, ParamId(index): ParamId) -> bool {
        self.quantized[index].is_some()
    }

    /// Returns a matrix as the operand of a GEMM, under the same conditions as [`tensor`](Self::tensor).
    pub fn weight(&self, id: ParamId) -> Weight {
        match &self.quantized[id.0] {
            Some(weight) => weight.clone(),
            None => Weight::Dense(self.tensor(id)),
        }
    }
}
