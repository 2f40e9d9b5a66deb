//! Metrics, and what the terminal shows. Internal to rlhf: nothing here is a stable interface.

pub mod console;
mod metrics;

pub use metrics::{Metrics, MetricsFile};
