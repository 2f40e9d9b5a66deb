//! Settings, the PPO step and the run around it. Internal to rlhf: nothing here is a stable interface.
//!
//! Start at `step.rs`. A *prompt* is a row of data; a *group* is the responses to one prompt; a *trajectory* is one
//! response with all that is computed for it.

pub mod advice;
pub mod algorithm;
pub mod clock;
mod collect;
pub mod correction;
pub mod dataset;
pub mod guard;
pub mod learner;
pub mod loss;
pub mod memory;
pub mod order;
pub mod policy;
pub mod prepare;
pub mod rewards;
pub mod scores;
mod statistics;
pub mod step;
pub mod trajectory;
mod update;
