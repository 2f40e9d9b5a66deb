//! One decoder for sampling, scoring and training, with a hand-written backward pass. Internal to rlhf: nothing here
//! is a stable interface.
//!
//! Work comes as a [`Pack`]: sequences end to end with no padding, and each shared prefix stored once. This crate
//! knows nothing of PPO: a loss reaches it as a derivative for each token.

mod adapter;
mod block;
mod classifier;
mod config;
mod decoder;
mod encoder;
mod export;
mod flops;
mod footprint;
mod gradients;
mod hardware;
mod layers;
mod model;
mod optimizer;
mod pack;
mod parameters;
mod passes;
mod rope;
mod sampler;
mod shard;
mod slice;
mod state;
mod tensor_file;
mod weights;
mod working;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

pub use adapter::StoredAdapter;
pub use candle_core::DType;
pub use classifier::{Classifier, ClassifierConfig, ClassifierInput};
pub use config::Config;
pub use decoder::{Head, Lora, Training};
pub use flops::Flops;
pub use footprint::{Bytes, Footprint};
pub use gradients::Gradients;
pub use hardware::Hardware;
pub use model::{Model, Options};
pub use optimizer::{AdamW, AdamWConfig};
pub use pack::{Limits, OUTPUTS_PER_ROW, Pack, Sequence, micro_batches};
pub use parameters::Parameter;
pub use passes::{PolicyPass, ValuePass};
pub use rlhf_kernels::{Cpu, Kernels, Sampled, Sampling, TokenStats};
pub use sampler::{Completion, Occupancy, Request, SamplerConfig, Stop};
pub use shard::Ranks;
pub use state::Snapshot;

/// Names a stream of random numbers. What is drawn depends on the key alone, never on what was drawn elsewhere.
pub type StreamKey = [u64; 4];

pub fn stream(key: StreamKey) -> ChaCha8Rng {
    let mut seed = [0; 32];
    seed.copy_from_slice(key.map(u64::to_le_bytes).as_flattened());
    ChaCha8Rng::from_seed(seed)
}
