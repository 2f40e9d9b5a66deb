//! A model's parameters, under transformers' names and in its layouts but for [experts](form), and where they live: in which precision, on
//! which device and on which rank. Layers refer to them by index.

mod balance;
pub mod form;
mod gradients;
pub mod init;
pub mod parts;
pub mod place;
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
pub(crate) use self::parts::Parts;
pub(crate) use self::place::{Place, Split};
pub(crate) use self::walk::Activity;
pub use self::walk::Hold;
use self::working::WorkingCopies;
use crate::ranks::Ranks;

/// An index into a model's parameters. A tied weight is one index used twice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Id(pub usize);

#[derive(Clone, Debug)]
pub struct Parameter {
    pub name: String,
    /// float32, unless it is a frozen matrix, which is as passes read it. It is this rank's slice, or its shard of
    /// that; where weights are offloaded, on the host. It is only ever changed in place.
    pub value: Tensor,
    pub trainable: bool,
}

pub(crate) struct Params {
    pub all: Vec<Parameter>,
    /// Of each parameter.
    pub places: Vec<Place>,
    /// The parameters of each *unit*: each block, and last all that lies outside the blocks.
    pub units: Vec<Vec<usize>>,
    /// For each block, the groups of matrices that decoding can multiply as one.
    pub joinable: Vec<Vec<Vec<Id>>>,
    pub kernels: Arc<dyn Kernels>,
    pub ranks: Ranks,
    pub offload: bool,
    pub hold: Hold,
    pub is_replica: bool,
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

    pub fn trainable_places(&self) -> impl Iterator<Item = (&Parameter, &Place)> {
        self.all.iter().zip(&self.places).filter(|(parameter, _)| parameter.trainable)
    }

    /// Whether any parameter's are sharded.
    pub fn divides(&self, what: Sharded) -> bool {
        self.ranks.dense.divides(what)
    }

    /// One parameter's own values on the host, gathered if need be.
    pub fn whole(&self, Id(at): Id) -> Result<Tensor> {
        let value = &self.all[at].value;
        if value.dtype() == DType::U8 { Ok(dequantize(value)?) } else { self.places[at].gather(value) }
    }
}
