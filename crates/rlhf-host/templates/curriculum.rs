//! A curriculum plugin, which picks the rows of each batch and sees their scores.
//!
//! Put your own logic in `select` and `record`. Build with `cargo build --release`, and test the library with
//! `rlhf plugin check`. `cargo doc -p rlhf-core --open` documents the interface.

use rlhf_core::{Curriculum, Group, Param, Params, Plugin, Result, Selection};

/// One instance of the plugin, which holds its parameters and its state.
struct Mine {
    threshold: f64,
    /// The most recent row that no episode solved.
    failed_row: Option<u64>,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "Tries a failed row again in the next batch";
    /// Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`.
    const PARAMS: &[Param] = &[Param::new("threshold", "1", "the score that counts as solved")];

    /// Validates the parameters and makes an instance.
    fn new(params: &Params) -> Result<Self> {
        Ok(Self { threshold: params.number("threshold", "a number", |_| true)?, failed_row: None })
    }

    /// Returns the state to store in a checkpoint.
    fn save(&self) -> Vec<u8> {
        self.failed_row.iter().flat_map(|row| row.to_le_bytes()).collect()
    }

    /// Restores what `save` returned, when a run resumes.
    fn load(&mut self, state: &[u8]) -> Result<()> {
        self.failed_row = state.try_into().ok().map(u64::from_le_bytes);
        Ok(())
    }
}

impl Curriculum for Mine {
    /// Edits the rows that the run would take without a curriculum. Take any random numbers from `selection.seed`.
    fn select(&mut self, _selection: &Selection, rows: &mut [u64]) -> Result<()> {
        if let Some(row) = self.failed_row.take()
            && !rows.contains(&row)
        {
            rows[0] = row;
        }
        Ok(())
    }

    /// Receives the scores of one row's episodes.
    fn record(&mut self, group: &Group) -> Result<()> {
        if group.scores.iter().all(|&score| score < self.threshold) {
            self.failed_row = Some(group.row);
        }
        Ok(())
    }
}

// This exports the C entry point through which rlhf loads the library.
rlhf_core::export_plugins!(curriculum: Mine);
