//! Objectives, and the guards around them. Internal to rlhf: nothing here is a stable interface.
//!
//! Start at `ppo/mod.rs`. An [`Objective`] updates its learners from a batch, and never knows where that came from.

mod advice;
pub mod correction;
mod guard;
pub mod learner;
pub mod loss;
mod objective;
mod passes;
pub mod ppo;
mod reference;

pub use advice::Adviser;
pub use guard::Guard;
pub use objective::Objective;
pub use passes::Splitter;
pub use reference::ReferencePolicy;
