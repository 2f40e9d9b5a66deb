//! Metrics, logs, experiment trackers, HTML reports and terminal output. This crate is internal to rlhf and has no
//! stable interface.
//!
//! A run's JSON Lines logs are the source of truth. The report and every tracker's files are derived from them, and can
//! be rebuilt.

pub mod console;
mod events;
mod log;
mod metrics;
mod record;
pub mod report;
pub mod secrets;
mod sink;
pub mod statistics;
mod step;
mod trackers;

pub use events::{Events, ROLLBACK};
pub use log::StepLog;
pub use metrics::Metrics;
pub use record::{EVENTS, Event, METRICS, SAMPLES, Sample, StepRecord, TextSpan};
pub use sink::RunOutcome;
pub use step::StepContext;
pub use trackers::{RunInfo, Service, Tracker};
