//! The interface of the consumers of a run's steps: the live report and the experiment trackers.

use anyhow::Result;

use crate::StepRecord;

/// How a run ended.
#[derive(Clone, Copy, PartialEq)]
pub enum RunOutcome {
    Finished,
    /// The run was interrupted, and can be resumed.
    Stopped,
    Failed,
}

pub(crate) trait Sink {
    fn add(&mut self, record: &StepRecord) -> Result<()>;

    /// Writes buffered output. It is called whenever no step is queued, and then at least once a second.
    fn flush(&mut self) -> Result<()>;

    fn finish(&mut self, outcome: RunOutcome) -> Result<()>;
}
