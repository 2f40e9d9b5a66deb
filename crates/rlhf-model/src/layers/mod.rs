//! The layers, each with its forward and backward pass. They know nothing of model families.

mod attention;
mod block;
mod decoder;
mod embedding;
mod layout;
mod linear;
mod mlp;
mod norm;
mod past;
mod runtime;
mod ulysses;

pub(crate) use self::attention::{Attention, AttentionSaved, Projection};
pub(crate) use self::block::{Block, BlockSaved, FeedForward, Forward, Mixer};
pub(crate) use self::decoder::Decoder;
pub(crate) use self::embedding::Embedding;
pub(crate) use self::layout::Layout;
pub(crate) use self::linear::{Adapter, Linear};
pub(crate) use self::mlp::{Mlp, MlpSaved};
pub(crate) use self::norm::Norm;
pub(crate) use self::past::Past;
pub use self::runtime::Flops;
pub(crate) use self::runtime::Runtime;
pub(crate) use self::ulysses::Ulysses;
