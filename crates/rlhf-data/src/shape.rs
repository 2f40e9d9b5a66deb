//! The shapes of rows, and the commands that take each.

use anyhow::Result;

use crate::record::Record;

/// What a row holds besides a prompt and its answer, as TRL, Alpaca and ShareGPT name it.
pub(crate) const COLUMNS: [&str; 12] = [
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
pub enum Shape {
    /// With or without stored responses.
    Prompts,
    /// Text or chats to imitate.
    Demonstrations,
    Pairs,
}

impl Shape {
    /// By the names of a record's columns.
    pub(crate) fn of(record: Record) -> Result<Self> {
        let has_prompt = record.has_any(&["prompt", "prompt_ids", "question", "problem"])?;
        let is_whole = record.has("text")? || (record.has("input")? && record.has("output")?);
        Ok(if record.has("chosen")? && record.has("rejected")? {
            Self::Pairs
        } else if (is_whole && !has_prompt)
            || record.has_any(&["messages", "conversations", "completion", "instruction"])?
        {
            Self::Demonstrations
        } else {
            Self::Prompts
        })
    }

    /// For one who has given such rows to another command.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Prompts => "these rows are prompts, which `rlhf train` and `rlhf distill` take",
            Self::Demonstrations => "these rows are demonstrations, which `rlhf sft` takes",
            Self::Pairs => "these rows are pairs, which `rlhf dpo` and `rlhf reward` take",
        }
    }
}
