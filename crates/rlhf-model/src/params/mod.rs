//! A model's tensors, under transformers' names and in its layouts. Layers refer to them by index.

pub mod gradients;
pub mod shard;
pub mod working;

use candle_core::Tensor;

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
