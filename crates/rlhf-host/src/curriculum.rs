//! The host's side of a curriculum's calls.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use rlhf_core::{Group, Needs, Selection, abi};

use crate::Instance;

/// This follows the rows that a native plugin edits, to detect a write past their end.
const CANARY: [u64; 8] = [0x5afe_c0de_5afe_c0de; 8];

impl Instance {
    /// Returns the `proposed` rows, `[batch_size]`, as edited by this curriculum.
    pub fn select(&mut self, selection: &Selection, proposed: &[u64]) -> Result<Vec<u64>> {
        ensure!(proposed.len() == selection.batch_size, "the rows do not fill the batch");
        let rows = match self.call_python(|python| python.select(selection, proposed)) {
            Some(rows) => rows?,
            None => {
                let Some(function) = self.descriptor().table.select else { return Ok(proposed.into()) };
                let raw = raw_selection(selection);
                let mut rows = [proposed, &CANARY].concat();
                // SAFETY: both pointers are to locals, and `rows` has room for the batch.
                self.call(|this, host| unsafe { function(this, host, &raw, rows.as_mut_ptr()) })?;
                ensure!(
                    rows.split_off(proposed.len()) == CANARY,
                    self.failure("it wrote out of the bounds of its rows")
                );
                rows
            }
        };
        let count = rows.len();
        ensure!(
            count == proposed.len(),
            self.failure(format!("it chose {count} rows for a batch of {}", proposed.len()))
        );
        let row_count = selection.row_count;
        if let Some(row) = rows.iter().find(|&&row| row_count > 0 && row >= row_count) {
            return Err(
                self.failure(format!("it chose row {row}, and the rows are numbered from 0 to {}", row_count - 1))
            );
        }
        // A weighted mixture of small datasets may itself propose a row twice.
        let count_distinct = |rows: &[u64]| HashSet::<&u64>::from_iter(rows).len();
        let cause = "it chose a row twice for one batch, which would only repeat its episodes";
        ensure!(count_distinct(&rows) >= count_distinct(proposed), self.failure(cause));
        Ok(rows)
    }

    /// Shows a curriculum the scores of one group.
    pub fn record(&mut self, group: &Group) -> Result<()> {
        if let Some(recorded) = self.call_python(|python| python.record(group)) {
            return recorded;
        }
        let Some(function) = self.descriptor().table.record else { return Ok(()) };
        let mut raw = abi::Group::default();
        raw.batch = group.batch;
        raw.row = group.row;
        raw.count = group.scores.len();
        raw.scores = group.scores.as_ptr();
        raw.episode_bytes = group.episodes.len();
        raw.episodes = group.episodes.as_ptr();
        // SAFETY: both arrays have their stated lengths.
        self.call(|this, host| unsafe { function(this, host, &raw) }).map(drop)
    }

    /// Returns the episodes of the groups that a curriculum hands back, concatenated.
    pub fn replay(&mut self, selection: &Selection) -> Result<Vec<u8>> {
        if !self.descriptor().needs(Needs::EPISODES) {
            return Ok(Vec::new());
        }
        if let Some(episodes) = self.call_python(|python| python.replay(selection)) {
            return episodes;
        }
        let Some(function) = self.descriptor().table.replay else { return Ok(Vec::new()) };
        let raw = raw_selection(selection);
        // SAFETY: the pointer is to a local.
        Ok(self.call(|this, host| unsafe { function(this, host, &raw) })?.written)
    }
}

fn raw_selection(selection: &Selection) -> abi::Selection {
    let mut raw = abi::Selection::default();
    raw.batch = selection.batch;
    raw.seed = selection.seed;
    raw.batch_size = selection.batch_size;
    raw.row_count = selection.row_count;
    raw
}
