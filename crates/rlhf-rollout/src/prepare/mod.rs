//! Tokenizes rows, and applies the length limits.

mod stored;
mod transcripts;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rlhf_data::{EncodedPrompt, Example, Row, Tokenizer};
use rlhf_settings::{Data, Objective, Truncation};

use crate::tool_catalog::TaskTools;

/// What was lost in tokenizing a row.
#[derive(Default)]
pub struct RowChanges {
    pub is_prompt_truncated: bool,
    pub is_response_truncated: bool,
    /// The row comes from a rollout dump, and its prompt's special tokens could not be restored.
    pub lacks_special_tokens: bool,
    /// The chat template left out the reasoning of earlier turns.
    pub drops_reasoning: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DropReason {
    Overlong,
    NothingToTrain,
    /// A pair's `chosen` and `rejected` are the same.
    EqualSides,
    /// The row's reward is below `data.min_reward`.
    LowReward,
    /// The row's `label` is false.
    Undesirable,
}

pub enum PreparedRow {
    /// A row gives one example, and a preference pair gives two.
    Kept {
        examples: Vec<Example>,
        changes: RowChanges,
    },
    Dropped(DropReason),
}

/// Everything that is needed to turn rows into examples.
#[derive(Clone)]
pub struct Preprocessor {
    pub data: Data,
    pub tokenizer: Arc<Tokenizer>,
    /// The shortest context length of the models that will read the rows.
    pub context: usize,
    pub vocab_size: usize,
    pub objective: Objective,
    /// `model.max_length`
    pub max_length: Option<usize>,
    /// `None` if the run has no tools, environment or agent.
    pub task_tools: Option<TaskTools>,
    /// Whether rows must keep all their columns, because a reward function reads them.
    pub keeps_columns: bool,
    /// Whether the user asked for several responses to each prompt, which implies that they are to be sampled.
    pub samples_responses: bool,
}

impl Preprocessor {
    /// Returns the length of the longest prompt that leaves room for a response of `response_length` tokens.
    pub(crate) fn prompt_limit(&self, response_length: usize) -> Result<usize> {
        ensure!(
            response_length < self.context,
            "a response of {response_length} tokens leaves no room for a prompt in the model's context of {}; \
             lower data.max_response_length",
            self.context
        );
        Ok(self.data.max_prompt_length.min(self.context - response_length))
    }

    /// Adds the task's tools and `data.system_prompt` to a row. Returns false if the row cannot take the system prompt.
    pub(crate) fn add_tools_and_system_prompt(&self, row: &mut Row) -> Result<bool> {
        if let Some(TaskTools::Catalog(catalog)) = &self.task_tools {
            catalog.set_row_tools(row)?;
        }
        Ok(self.data.system_prompt.as_ref().is_none_or(|text| row.add_system_prompt(text)))
    }

    /// Tokenizes the row at `index` of its dataset. If `is_offline`, the row's stored response is tokenized too.
    pub(crate) fn prepare(&self, index: usize, mut row: Row, is_offline: bool) -> Result<PreparedRow> {
        let data = &self.data;
        if let Some(min_reward) = data.min_reward {
            let reward = row
                .reward
                .context("data.min_reward is set, and it has no `reward`; add that column, or leave the setting out")?;
            if reward < min_reward {
                return Ok(PreparedRow::Dropped(DropReason::LowReward));
            }
        }
        if row.is_undesirable {
            return Ok(PreparedRow::Dropped(DropReason::Undesirable));
        }
        if !row.transcripts.is_empty() {
            return self.prepare_transcripts(index, row);
        }
        let EncodedPrompt { ids: mut prompt, is_shortened, lacks_special_tokens } =
            self.tokenizer.encode_prompt(&row, data.max_prompt_length.min(self.context))?;
        row.prompt_ids = None;
        ensure!(!prompt.is_empty(), "the prompt is empty");
        self.check_token_ids("prompt", &prompt)?;
        let mut changes = RowChanges { lacks_special_tokens, ..RowChanges::default() };

        let mut stored = None;
        if is_offline {
            let (response, is_truncated) = self.take_stored_response(&mut row)?;
            if is_truncated && data.filter_overlong_prompts {
                return Ok(PreparedRow::Dropped(DropReason::Overlong));
            }
            ensure!(
                !is_truncated || data.truncation != Truncation::Error,
                "the response has more than data.max_response_length={} tokens; raise it, drop such rows with \
                 data.filter_overlong_prompts=true, or cut them with data.truncation=right",
                data.max_response_length
            );
            if self.objective != Objective::Ppo && !response.mask.contains(&true) {
                return self
                    .drop_unusable(DropReason::NothingToTrain, "its `response_mask` leaves no token to train on");
            }
            changes.is_response_truncated = is_truncated;
            stored = Some(response);
        } else {
            row.reward = None;
        }

        let response_length = stored.as_ref().map_or(data.max_response_length, |response| response.tokens.len());
        let limit = self.prompt_limit(response_length)?;
        if prompt.len() > limit {
            if data.filter_overlong_prompts {
                return Ok(PreparedRow::Dropped(DropReason::Overlong));
            }
            if data.truncation == Truncation::Error {
                bail!(self.overlong_prompt_message(prompt.len(), is_shortened, limit));
            }
            self.truncate_prompt(&mut prompt, limit);
            changes.is_prompt_truncated = true;
        }

        let earlier_rows = std::mem::take(&mut row.earlier);
        let mut earlier = Vec::new();
        if is_offline {
            for sequence in earlier_rows {
                let sequence = Row { reward: row.reward, ..sequence };
                match self.prepare(index, sequence, true).context("in `earlier_sequences`")? {
                    PreparedRow::Kept { examples, .. } => earlier.extend(examples.into_iter().map(Arc::new)),
                    dropped => return Ok(dropped),
                }
            }
        }
        Ok(PreparedRow::Kept { examples: vec![Example { index, row, prompt, stored, earlier }], changes })
    }

    /// `is_lower_bound` says that the prompt was only partly tokenized, and is longer than `length`.
    fn overlong_prompt_message(&self, length: usize, is_lower_bound: bool, limit: usize) -> String {
        let count = if is_lower_bound { format!("more than {length}") } else { length.to_string() };
        if limit < self.data.max_prompt_length {
            format!(
                "the prompt has {count} tokens, and the model's context of {} has room for {limit} beside the \
                 response; lower data.max_response_length, or set data.filter_overlong_prompts=true or data.truncation",
                self.context
            )
        } else {
            format!(
                "the prompt has {count} tokens, and data.max_prompt_length is {limit}; raise it, or set \
                 data.filter_overlong_prompts=true or data.truncation=left, right or middle"
            )
        }
    }

    fn truncate_prompt(&self, prompt: &mut Vec<u32>, limit: usize) {
        let length = prompt.len();
        let kept = limit.min(length);
        let removed = match self.data.truncation {
            Truncation::Left => 0..length - kept,
            Truncation::Middle => kept / 2..length - (kept - kept / 2),
            Truncation::Right | Truncation::Error => kept..length,
        };
        prompt.drain(removed);
    }

    /// Drops a row if `data.filter_unusable_rows` allows that, and otherwise fails with `message`.
    fn drop_unusable(&self, reason: DropReason, message: &str) -> Result<PreparedRow> {
        ensure!(self.data.filter_unusable_rows, "{message}; remove it, or set data.filter_unusable_rows=true");
        Ok(PreparedRow::Dropped(reason))
    }

    /// Checks that `ids` are within the vocabulary. `part` says what they are, for the message.
    fn check_token_ids(&self, part: &str, ids: &[u32]) -> Result<()> {
        let vocab_size = self.vocab_size;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= vocab_size) {
            bail!(
                "the {part} holds the id {id}, outside the model's vocabulary of {vocab_size}; use the model's own \
                 tokenizer"
            );
        }
        Ok(())
    }
}
