//! The kinds of row that a dataset can hold, and the commands that accept each kind.

use anyhow::Result;

use crate::record::Record;

/// The columns that make up a demonstration or a preference pair in TRL's, Alpaca's and ShareGPT's formats.
pub(crate) const TRANSCRIPT_COLUMNS: [&str; 12] = [
    "messages",
    "conversations",
    "completion",
    "instruction",
    "text",
    "chosen",
    "rejected",
    "margin",
    "label",
    "response",
    "history",
    "output",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowKind {
    /// Prompts for RL, with or without stored responses.
    Prompts,
    /// Texts or chats for supervised fine-tuning.
    Demonstrations,
    /// Preference pairs of a chosen and a rejected response.
    Pairs,
}

impl RowKind {
    /// Infers a record's kind from the names of its columns.
    pub(crate) fn of(record: Record) -> Result<Self> {
        let has_prompt = record.has_any(&["prompt", "prompt_ids", "question", "problem"])?;
        let is_whole_text = record.has("text")? || (record.has("input")? && record.has("output")?);
        Ok(if record.has("chosen")? && record.has("rejected")? {
            Self::Pairs
        } else if (is_whole_text && !has_prompt)
            || record.has_any(&["messages", "conversations", "completion", "instruction"])?
        {
            Self::Demonstrations
        } else {
            Self::Prompts
        })
    }

    /// Returns a hint for a user who gave rows of this kind to the wrong command.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Prompts => "these rows are prompts, which `rlhf train` and `rlhf distill` take",
            Self::Demonstrations => "these rows are demonstrations, which `rlhf sft` takes",
            Self::Pairs => "these rows are pairs, which `rlhf dpo` and `rlhf reward` take",
        }
    }
}
