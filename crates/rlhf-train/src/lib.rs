//! Objectives, and the guards around them. Internal to rlhf: nothing here is a stable interface.
//!
//! Start at `supervised.rs`, and then `ppo/mod.rs`.
//! An [`Objective`] updates its learners from a batch, and never knows where that came from.

mod advice;
mod columns;
pub mod correction;
mod distill;
mod guard;
pub mod learner;
pub mod loss;
mod objective;
mod passes;
pub mod ppo;
mod preference;
mod reference;
mod supervised;

pub use advice::Adviser;
pub use distill::{Distill, Teacher};
pub use guard::Guard;
pub use objective::{Evaluation, Objective};
pub use passes::Splitter;
pub use preference::{Preference, Scorer};
pub use reference::{CACHE_BYTES as REFERENCE_CACHE_BYTES, ReferencePolicy};
pub use supervised::Supervised;
