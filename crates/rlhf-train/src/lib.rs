//! Settings, the PPO step and the run around it. Internal to rlhf: nothing here is a stable interface.
//!
//! Start at `step.rs`. A *prompt* is a row of data; a *group* is the responses to one prompt; a *trajectory* is one
//! response with all that is computed for it.

mod ablate;
mod adapter;
mod advice;
mod checkpoint;
mod clock;
mod collect;
pub mod correction;
mod dataset;
pub mod device;
mod eval;
mod folder;
mod guard;
mod interrupt;
mod job;
pub mod learner;
mod limits;
pub mod loss;
mod machines;
mod memory;
mod order;
mod plan;
mod plugins;
mod policy;
mod predict;
mod prepare;
mod pretrained;
mod report;
mod rewards;
mod rollout;
mod run;
mod samples;
mod scores;
mod sizing;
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
