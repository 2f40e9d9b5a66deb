//! Curricula, which choose what each step trains on.

use crate::{Plugin, Result};

/// A curriculum picks the rows of each batch, sees their scores, and may hand back earlier episodes.
///
/// For each batch the host calls [`select`](Self::select), samples and scores the rows, calls
/// [`replay`](Self::replay), and then [`record`](Self::record) for each new group. With `rollout.lag`, `select` is
/// called that many batches ahead.
pub trait Curriculum: Plugin {
    /// Edits `rows`, `[batch_size]`, in place. On entry it holds the rows that the run would take without a curriculum.
    /// A batch must not repeat a row.
    fn select(&mut self, _selection: &Selection, _rows: &mut [u64]) -> Result<()> {
        Ok(())
    }

    /// Receives the scores of one group.
    fn record(&mut self, _group: &Group) -> Result<()> {
        Ok(())
    }

    /// Returns the [`episodes`](Group::episodes) of up to `batch_size` earlier groups, to train on after the batch's
    /// own. The host calls it only if the plugin declares [`Needs::EPISODES`](crate::Needs::EPISODES).
    fn replay(&mut self, _selection: &Selection) -> Result<Vec<Vec<u8>>> {
        Ok(Vec::new())
    }
}

/// The batch that a curriculum is choosing for.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// The batch's number, from 1. It is the step's number, unless dynamic sampling takes several batches in a step.
    pub batch: u64,
    /// A seed for this call's random numbers, which depends only on the run's seed and the batch.
    pub seed: u64,
    /// The number of rows in a batch.
    pub batch_size: usize,
    /// Rows are numbered from 0 up to this. It is 0 if the data has no end.
    pub row_count: u64,
}

/// The episodes that were sampled for one row, in one role.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Group<'a> {
    /// The number of the batch that they were sampled for.
    pub batch: u64,
    /// Their row.
    pub row: u64,
    /// Each episode's score, before shaping.
    pub scores: &'a [f64],
    /// The episodes, in a form that only the host reads. It is empty without
    /// [`Needs::EPISODES`](crate::Needs::EPISODES).
    pub episodes: &'a [u8],
}
