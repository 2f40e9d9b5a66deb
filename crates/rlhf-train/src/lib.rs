//! Settings, the PPO step and the run around it. Internal to rlhf: nothing here is a stable interface.
//!
//! Start at `step.rs`. A *prompt* is a row of data; a *group* is the responses to one prompt; a *trajectory* is one
//! response with all that is computed for it.

mod ablate;
mod advice;
mod algorithm;
mod checkpoint;
mod clock;
mod collect;
pub mod correction;
mod dataset;
mod eval;
mod folder;
mod guard;
mod interrupt;
pub mod learner;
pub mod loss;
mod memory;
mod order;
pub mod plan;
mod policy;
mod predict;
mod prepare;
mod report;
mod rewards;
mod rollout;
mod run;
mod samples;
mod scores;
mod start;
mod statistics;
mod step;
mod trajectory;
mod update;
mod validation;

pub use ablate::ablate;
pub use eval::eval;
pub use folder::require_room_for_report;
pub use interrupt::Interrupted;
pub use predict::predict;
pub use rollout::rollout;
pub use start::train;
