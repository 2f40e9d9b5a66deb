//! What follows a run step by step: the report, or a tracker.

use anyhow::Result;

use crate::Record;

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Finished,
    Stopped,
    Failed,
}

pub(crate) trait Sink {
    fn add(&mut self, record: &Record) -> Result<()>;

    /// Called whenever no step is waiting, and at least once a second then.
    fn flush(&mut self) -> Result<()>;

    fn finish(&mut self, outcome: Outcome) -> Result<()>;
}
