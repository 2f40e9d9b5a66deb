//! Metrics, logs, trackers, reports, and what the terminal shows. Internal to rlhf: nothing here is a stable interface.
//!
//! A run's logs are the record. The report and every tracker's files are made from them, and can be made again.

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
pub use metrics::{Metrics, UNNAMED_FILES};
pub use record::{EVENTS, Event, METRICS, Record, SAMPLES, Sample, Span};
pub use sink::Outcome;
pub use step::Step;
pub use trackers::{RunInfo, Service, Tracker};
