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
mod forward;
mod grouped_linear;
mod hyper_connection;
mod indexer;
mod latent;
mod layer;
mod layout;
mod linear;
mod mamba;
mod mlp;
mod ngrams;
mod norm;
mod per_layer;
mod projection;
mod router;
mod runtime;
mod shared_kv;
mod sublayer;
mod ulysses;

pub(crate) use self::attention::Attention;
pub(crate) use self::block::{BlockSaved, DecoderBlock};
pub(crate) use self::convolution::{Convolution, ShortConvolution};
pub(crate) use self::core_attention::{CoreAttention, CoreAttentionSaved};
pub(crate) use self::decoder::{Decoder, DecoderSaved, RopeTable};
pub(crate) use self::delta_net::{DeltaNet, DeltaProjections};
pub(crate) use self::embedding::{Embedding, Table};
pub(crate) use self::expert_mlp::ExpertMlp;
pub(crate) use self::expert_parallel::LocalExperts;
pub(crate) use self::experts::{Experts, LatentProjections, PackedDispatch};
pub(crate) use self::forward::{Forward, PackedSaved, SavedTypes};
pub(crate) use self::grouped_linear::{GroupedAdapter, GroupedLinear, GroupedMatrix};
pub(crate) use self::hyper_connection::{HyperConnection, StreamMixer};
pub(crate) use self::indexer::{Indexer, IndexerOutput};
pub(crate) use self::latent::{LatentAttention, LatentSizes};
pub(crate) use self::layer::Layer;
pub(crate) use self::layout::{BackwardContext, ResponseRows, SharedGradients, TokenLayout};
pub(crate) use self::linear::{Adapter, Linear};
pub(crate) use self::mamba::Mamba;
pub(crate) use self::mlp::Mlp;
pub(crate) use self::ngrams::NgramLayer;
pub(crate) use self::norm::Norm;
pub(crate) use self::per_layer::{PerLayerEmbeddings, PerLayerGate};
pub(crate) use self::projection::Projection;
pub(crate) use self::router::Router;
pub use self::runtime::Flops;
pub(crate) use self::runtime::Runtime;
pub(crate) use self::shared_kv::SharedKvAttention;
pub(crate) use self::sublayer::{PostOp, Sublayer};
pub(crate) use self::ulysses::UlyssesAttention;
