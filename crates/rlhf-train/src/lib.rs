//! The training objectives, and the guards that watch them. This crate is internal to rlhf, and nothing in it is a
//! stable interface.
//!
//! An [`Objective`] updates its models from a batch, without knowing where the batch came from. The shortest one is in
//! `supervised.rs`, and PPO's step is in `ppo/mod.rs`.

mod advice;
mod columns;
pub mod correction;
mod distill;
mod guard;
pub mod learner;
pub mod loss;
mod micro_batcher;
mod objective;
pub mod ppo;
mod preference;
mod reference;
mod supervised;

pub use advice::Adviser;
pub use distill::{Distill, Teacher};
pub use guard::Guard;
pub use micro_batcher::MicroBatcher;
pub use objective::{Evaluation, Objective};
pub use preference::{PairScorer, Preference};
pub use reference::{CACHE_BYTES as REFERENCE_CACHE_BYTES, ReferencePolicy};
pub use supervised::Supervised;
