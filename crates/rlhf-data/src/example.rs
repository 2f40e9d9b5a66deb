//! A tokenized row.

use std::sync::Arc;

use anyhow::Result;

use crate::row::Row;
use crate::tokenizer::Tokenizer;
use crate::turn_span::TurnSpan;

#[derive(Default)]
pub struct Example {
    /// The row's index in the dataset.
    pub index: usize,
    /// The row as it was read, without the columns that were moved to the fields below.
    pub row: Row,
    /// The prompt's token ids.
    pub prompt: Vec<u32>,
    /// The response that the data provides, for offline training.
    pub stored: Option<StoredResponse>,
    /// The earlier sequences of a stored episode whose agent rewrote its history.
    pub earlier: Vec<Arc<Example>>,
}

#[derive(Clone, Debug, Default)]
pub struct StoredResponse {
    pub tokens: Vec<u32>,
    /// `[tokens]`: whether each token is trained on.
    pub mask: Vec<bool>,
    /// `[tokens]`: the log-probabilities under the policy that sampled the response, if they were stored.
    pub rollout_log_probs: Option<Vec<f32>>,
    /// Whether the response was truncated at the length limit.
    pub truncated: bool,
    pub turns: Vec<TurnSpan>,
}

impl Example {
    /// Returns the prompt for display: its last message that is not the assistant's, or else its decoded tokens.
    pub fn question(&self, tokenizer: &Tokenizer) -> Result<String> {
        match self.row.prompt.iter().rfind(|message| message.role != "assistant") {
            Some(message) => Ok(message.content.clone()),
            None => tokenizer.decode(&self.prompt),
        }
    }
}

/// The data source of a row that has none.
pub const UNKNOWN_DATA_SOURCE: &str = "unknown";

pub fn data_source(row: &Row) -> &str {
    row.data_source.as_deref().unwrap_or(UNKNOWN_DATA_SOURCE)
}
