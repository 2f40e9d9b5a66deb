//! Metrics, and what the terminal shows. Internal to rlhf: nothing here is a stable interface.

pub mod console;
mod log;
mod metrics;

pub use log::StepLog;
pub use metrics::Metrics;
