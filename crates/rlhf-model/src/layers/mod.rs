//! The layers, each with its forward and backward pass. They know nothing of model families.
//!
//! In a backward pass, `d_x` is the gradient of `x`. A layer's `Saved` struct has the activations that its backward
//! pass needs, and `saved_width` estimates their number for each token. In shapes, *output rows* are all the tokens,
//! except in the last block, where they are only those that predict a response token.

mod attention;
mod balance;
mod block;
mod convolution;
mod core_attention;
mod decoder;
mod delta_net;
mod embedding;
mod expert_mlp;
mod expert_parallel;
mod experts;
mod feed_forward;
mod forward;
mod latent;
mod layout;
mod linear;
mod mixer;
mod mlp;
mod norm;
mod projection;
mod router;
mod runtime;
mod ulysses;

pub(crate) use self::attention::Attention;
pub(crate) use self::block::{BlockSaved, DecoderBlock, PostOp, Sublayer};
pub(crate) use self::convolution::{Convolution, ShortConvolution};
pub(crate) use self::core_attention::{CoreAttention, CoreAttentionSaved};
pub(crate) use self::decoder::{Decoder, RopeTable};
pub(crate) use self::delta_net::{DeltaNet, DeltaProjections};
pub(crate) use self::embedding::Embedding;
pub(crate) use self::expert_parallel::LocalExperts;
pub(crate) use self::experts::{Experts, GroupedLinear, PackedDispatch};
pub(crate) use self::feed_forward::FeedForward;
pub(crate) use self::forward::Forward;
pub(crate) use self::latent::{LatentAttention, LatentSizes};
pub(crate) use self::layout::{BackwardContext, ResponseRows, TokenLayout};
pub(crate) use self::linear::{Adapter, Linear};
pub(crate) use self::mixer::Mixer;
pub(crate) use self::mlp::Mlp;
pub(crate) use self::norm::Norm;
pub(crate) use self::projection::Projection;
pub(crate) use self::router::Router;
pub use self::runtime::Flops;
pub(crate) use self::runtime::Runtime;
pub(crate) use self::ulysses::UlyssesAttention;
