//! One row as token ids.

use std::sync::Arc;

use anyhow::Result;

use crate::row::Row;
use crate::tokenizer::Tokenizer;

#[derive(Default)]
pub struct Example {
    /// Its place in the data set.
    pub index: usize,
    /// What was read, less the columns that became the fields below.
    pub row: Row,
    pub prompt: Vec<u32>,
    pub stored: Option<StoredResponse>,
    /// A stored episode's other sequences.
    pub earlier: Vec<Arc<Example>>,
}

#[derive(Clone, Debug, Default)]
pub struct StoredResponse {
    pub tokens: Vec<u32>,
    /// Whether each token is trained on.
    pub mask: Vec<bool>,
    /// Under the distribution that it was drawn from, if that is known.
    pub rollout_log_probs: Option<Vec<f32>>,
    /// Whether it was cut at the limit.
    pub truncated: bool,
}

impl Example {
    /// The prompt as a reader would want it: the last message, before any that the model is to go on with.
    pub fn question(&self, tokenizer: &Tokenizer) -> Result<String> {
        let asked = self.row.prompt.iter().rfind(|message| message.role != "assistant");
        asked.map_or_else(|| tokenizer.decode(&self.prompt), |last| Ok(last.content.clone()))
    }
}

/// The data source of a row that has none.
pub const UNKNOWN: &str = "unknown";

pub fn data_source(row: &Row) -> &str {
    row.data_source.as_deref().unwrap_or(UNKNOWN)
}
