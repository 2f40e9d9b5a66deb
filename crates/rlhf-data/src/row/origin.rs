//! Where a row came from.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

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

/// A data file.
#[derive(Debug, Default)]
pub struct DataFile {
    pub name: String,
    /// How it was understood, as in "CSV with semicolons".
    pub form: String,
    /// How its responses were sampled, if `rlhf rollout` wrote it.
    pub provenance: Option<Provenance>,
    pub(crate) counts_lines: bool,
    /// Whether every struct has all the fields that any has, with null for those that it lacks.
    pub(crate) is_padded: bool,
}

/// A row's place, as errors give it.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub source: Arc<DataFile>,
    /// From 1.
    pub number: usize,
}

impl Origin {
    pub(crate) fn of(source: DataFile) -> Self {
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
