//! A run, from its settings to its exported model. Internal to rlhf: nothing here is a stable interface.
//!
//! 1. [`resolve`] turns what the user gave into a [`TrainingJob`], whose [`RunSpec`] never changes afterwards.
//! 2. [`estimate`] predicts memory and time from that spec.
//! 3. `build.rs` loads the models and assembles the trainer, whose step is in `trainer/`.
//! 4. [`run`] loops over that step, and validates, logs and saves checkpoints.

mod announce;
pub mod atomic;
mod build;
pub mod checkpoint;
pub mod device;
pub mod estimate;
pub mod evaluate;
mod fingerprint;
pub mod folder;
mod host_memory;
mod job;
mod layout;
pub mod options;
mod plugins;
pub mod pretrained;
pub mod resolve;
pub mod run;
mod samples;
pub mod self_check;
mod spec;
pub mod stopping;
mod strategies;
mod trainer;
mod validation;

pub use job::{Job, ObjectiveJob, SamplingJob, TrainingJob};
pub use layout::{Layout, Topology};
pub use spec::RunSpec;
pub use validation::Validation;
