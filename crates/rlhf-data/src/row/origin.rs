//! Records which file and line a row came from.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The model and sampling settings that produced a file of trajectories.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    pub model: String,
    pub temperature: f64,
    pub top_k: Option<usize>,
    pub top_p: f64,
    pub n: usize,
    pub max_response_length: usize,
    pub ignore_eos: bool,
    pub seed: u64,
}

/// What is known about a data file as a whole. All of its rows share this.
#[derive(Debug, Default)]
pub struct DataFile {
    pub name: String,
    /// How the file was parsed, such as "JSON Lines".
    pub form: String,
    /// How the file's responses were sampled, if `rlhf rollout` wrote it.
    pub provenance: Option<Provenance>,
    /// Whether a row's number is a line number, rather than its position among the rows.
    pub(crate) counts_lines: bool,
    /// Whether every struct has the union of all fields, with null for those that it lacks, as in Parquet.
    pub(crate) is_padded: bool,
}

/// A row's location, for error messages.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub source: Arc<DataFile>,
    /// The line or row number, counted from 1.
    pub number: usize,
}

impl Origin {
    pub(crate) fn new(source: DataFile) -> Self {
        Self { source: Arc::new(source), number: 0 }
    }

    pub(crate) fn at(&self, number: usize) -> Self {
        Self { source: self.source.clone(), number }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {} {}", self.source.name, if self.source.counts_lines { "line" } else { "row" }, self.number)
    }
}
