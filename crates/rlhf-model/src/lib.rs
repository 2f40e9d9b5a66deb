//! One decoder for sampling, scoring and training, with a hand-written backward pass. This crate is internal to rlhf,
//! and nothing in it is a stable interface.
//!
//! The input of a forward pass is a [`PackedBatch`]: sequences laid end to end without padding, with each shared prefix
//! stored once. The crate knows nothing of PPO. A loss reaches it only as a derivative for each token.

mod arch;
mod classifier;
mod cluster;
mod costs;
mod engine;
mod files;
mod footprint;
mod hardware;
mod layers;
mod model;
mod names;
mod operations;
mod optimizer;
mod params;
mod pass;
mod precedence;
mod prefix;
mod random;
mod ranks;
mod replica;

pub use arch::builder::{Head, Training};
pub use arch::config::ModelConfig;
pub use arch::lora::{AdapterSize, Lora};
pub use candle_core::DType;
pub use classifier::{Classifier, ClassifierConfig, ClassifierInput};
pub use cluster::{Cluster, with_work};
pub use costs::{Collectives, CostModel, PassCost, PassSize};
pub use engine::Engine;
pub use engine::driver::{
    Driver, DriverConfig, EngineReport, FinishReason, FinishedResponse, NextMask, ResponseUpdate, StopCondition,
};
pub use engine::echo::PromptLogProbs;
pub use engine::generate::{Completion, GenerateOptions, StopFn};
pub use engine::penalties::Penalties;
pub use engine::request::{
    Alternatives, DecodingParams, EngineConfig, EngineEvent, EngineRequest, EngineStats, RequestId, ResponseId,
    Workload,
};
pub use engine::size::CacheCost;
pub use files::adapter::StoredAdapter;
pub use files::state::WeightSnapshot;
pub use footprint::{Footprint, MicroBatchSize, WeightBytes};
pub use hardware::Hardware;
pub use layers::Flops;
pub use model::{Model, ModelOptions};
pub use operations::ModelUse;
pub use optimizer::{AdamW, AdamWConfig};
pub use params::{ExpertLoad, Gradients, Hold, Parameter};
pub use pass::distill::{TeacherFeatures, TokenDivergence};
pub use pass::micro_batch::{BatchLimits, micro_batches, micro_batches_in_units};
pub use pass::outputs::{PolicyPass, ValuePass};
pub use pass::pack::{OUTPUTS_PER_ROW, PackedBatch, Sequence};
pub use pass::routes::{RouteTable, SampledRoutes, merge_routes};
pub use prefix::{PrefixHash, PrefixKey};
pub use random::{StreamKey, stream};
pub use ranks::{GroupShape, ModelPartition, RankLayout, Ranks, ShardingShape};
pub use replica::ReplicaWeights;
pub use rlhf_kernels::{Cpu, Divergence, Kernels, SampledToken, Sampling, TokenMask, TokenStats};
