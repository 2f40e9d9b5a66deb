//! Settings, the PPO step and the run around it. Internal to rlhf: nothing here is a stable interface.
//!
//! Start at `step.rs`. A *prompt* is a row of data; a *group* is the responses to one prompt; a *trajectory* is one
//! response with all that is computed for it.

pub mod advice;
pub mod correction;
pub mod dataset;
pub mod guard;
pub mod learner;
pub mod loss;
pub mod objective;
pub mod order;
pub mod passes;
pub mod ppo;
pub mod prepare;
pub mod reference;
pub mod rewards;
pub mod sampler;
pub mod scores;
pub mod sources;
