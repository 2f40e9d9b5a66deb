//! A model's parameters, under transformers' names and in its layouts but for [experts](form), and where they live: in which precision, on
//! which device and on which rank. Layers refer to them by index.

mod balance;
pub mod form;
mod gradients;
pub mod init;
pub mod shard;
mod walk;
mod working;

use std::sync::{Arc, Mutex};

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_kernels::{Kernels, dequantize};

pub use self::balance::ExpertLoad;
pub use self::gradients::Gradients;
pub(crate) use self::init::{Init, Spec};
pub use self::shard::Ranks;
use self::shard::assemble;
use self::working::WorkingCopies;

/// An index into a model's parameters. A tied weight is one index used twice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Id(pub usize);

#[derive(Clone, Debug)]
pub struct Parameter {
    pub name: String,
    /// float32, unless it is a frozen matrix, which is as passes read it. Where weights are sharded, this rank's shard;
    /// where they are offloaded, on the host. It is only ever changed in place.
    pub value: Tensor,
    pub trainable: bool,
}

pub(crate) struct Params {
    pub all: Vec<Parameter>,
    /// Of each parameter when it is whole.
    pub shapes: Vec<Vec<usize>>,
    /// The parameters of each *unit*: each block, and last all that lies outside the blocks.
    pub units: Vec<Vec<usize>>,
    /// For each block, the groups of matrices that decoding can multiply as one.
    pub joinable: Vec<Vec<Vec<Id>>>,
    pub kernels: Arc<dyn Kernels>,
    pub ranks: Ranks,
    pub offload: bool,
    working: Mutex<WorkingCopies>,
}

impl Params {
    /// The last unit, whose index is also the count of blocks.
    fn outer_unit(&self) -> usize {
        self.units.len() - 1
    }

    pub fn trainable(&self) -> impl Iterator<Item = &Parameter> {
        self.all.iter().filter(|parameter| parameter.trainable)
    }

    /// Each trainable parameter, with its shape when whole.
    pub fn trainable_shapes(&self) -> impl Iterator<Item = (&Parameter, &[usize])> {
        self.all.iter().zip(self.shapes.iter().map(Vec::as_slice)).filter(|(parameter, _)| parameter.trainable)
    }

    /// One parameter's own values, gathered if need be.
    pub fn whole(&self, Id(at): Id) -> Result<Tensor> {
        let value = &self.all[at].value;
        if self.ranks.divides(Sharded::Parameters) {
            assemble(self.ranks.shards.all_gather(value)?, &self.shapes[at])
        } else if value.dtype() == DType::U8 {
            Ok(dequantize(value)?)
        } else {
            Ok(value.clone())
        }
    }
}
