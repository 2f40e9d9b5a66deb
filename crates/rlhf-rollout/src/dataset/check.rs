//! Checks every row of a dataset before a run starts, and collects its statistics.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use rlhf_data::{Example, LengthEstimator, Row, RowStore, TemplateInputs, Transcript};
use rlhf_track::console::Bar;

use super::stats::{DatasetStats, RowWarning};
use crate::prepare::{PreparedRow, Preprocessor, RowChanges};
use crate::tool_catalog::TaskTools;

const ROWS_PER_PROGRESS_UPDATE: usize = 1024;

/// Checks the rows of `store` at `indices`, in parallel.
pub fn check_rows(
    store: &RowStore,
    indices: &[u32],
    preprocessor: &Preprocessor,
    is_offline: bool,
) -> Result<DatasetStats> {
    let bar = Bar::new("checking rows", indices.len());
    let check_part = |part: &[u32]| {
        let mut checker = RowChecker {
            preprocessor,
            is_offline,
            estimator: LengthEstimator::new(&preprocessor.tokenizer, preprocessor.vocab_size),
            checked_role_lists: HashSet::new(),
            stats: DatasetStats::default(),
        };
        for (row, &index) in store.rows(part.iter().map(|&index| index as usize)).zip(part) {
            let row = row?;
            let origin = row.origin.clone();
            checker.check(index, row).with_context(|| origin.to_string())?;
            if (index as usize).is_multiple_of(ROWS_PER_PROGRESS_UPDATE) {
                bar.advance(ROWS_PER_PROGRESS_UPDATE);
            }
        }
        Ok(checker.stats)
    };
    // All results are collected first, so that the reported error is the first row's and not the fastest thread's.
    let part_size = indices.len().div_ceil(rayon::current_num_threads()).max(1);
    let parts: Vec<Result<DatasetStats>> = indices.par_chunks(part_size).map(check_part).collect();
    let mut stats = DatasetStats::default();
    for part in parts {
        stats.append(part?);
    }
    Ok(stats)
}

/// Checks one thread's part of the rows.
struct RowChecker<'a> {
    preprocessor: &'a Preprocessor,
    is_offline: bool,
    estimator: LengthEstimator<'a>,
    /// The lists of roles with which the chat template has been found to keep every message.
    checked_role_lists: HashSet<Vec<String>>,
    stats: DatasetStats,
}

impl RowChecker<'_> {
    fn check(&mut self, index: u32, mut row: Row) -> Result<()> {
        let has_system_prompt = self.preprocessor.add_tools_and_system_prompt(&mut row)?;
        self.stats.count_if(!has_system_prompt, RowWarning::LacksSystemPrompt);
        if row.needs_chat_template() {
            let drops_reasoning = self.check_rendering(&row)?;
            self.stats.count_if(drops_reasoning, RowWarning::DroppedReasoning);
            let ends_with_assistant = row.prompt.last().is_some_and(|last| last.role == "assistant");
            let starts_another_reply = ends_with_assistant && !self.preprocessor.tokenizer.continues_final_message();
            self.stats.count_if(starts_another_reply, RowWarning::EndsWithAssistant);
        }
        self.stats.rows_with_rewards += usize::from(row.reward.is_some());
        self.stats.rows_with_margins += usize::from(row.margin.is_some());
        self.stats.plain_text_rows += usize::from(matches!(row.transcripts.first(), Some(Transcript::Text { .. })));

        if let Some(prompt_length) = self.estimate_short_prompt(&row)? {
            self.stats.add_lengths(prompt_length, self.preprocessor.data.max_response_length);
            self.stats.kept.push(index);
            return Ok(());
        }
        match self.preprocessor.prepare(0, row, self.is_offline)? {
            PreparedRow::Kept { examples, changes } => {
                self.record_examples(&examples, &changes);
                self.stats.kept.push(index);
            }
            PreparedRow::Dropped(reason) => self.stats.count(RowWarning::Dropped(reason)),
        }
        Ok(())
    }

    /// Fails if the chat template would lose a row's tools or a part of its prompt. Returns whether the template leaves
    /// out the reasoning of earlier turns.
    fn check_rendering(&mut self, row: &Row) -> Result<bool> {
        let Preprocessor { tokenizer, keeps_columns, task_tools, .. } = self.preprocessor;
        // A `tools` column that holds something else may be meant for the user's own code.
        ensure!(
            row.tools.is_none() || row.tool_schemas().is_some() || *keeps_columns || task_tools.is_some(),
            "its `tools` are not a list of JSON schemas, so the model cannot see them; fix the column, or rename it"
        );
        // Transcripts are checked when they are tokenized, and an agent builds its own prompts.
        if !row.transcripts.is_empty() || matches!(task_tools, Some(TaskTools::Agent)) {
            return Ok(false);
        }
        let mut inputs = row.template_inputs();
        if task_tools.is_some() {
            // The task has already reported whether the template shows its tools.
            inputs.tools = None;
        }
        // Prompts of plain messages are checked only once for each list of roles.
        let roles = Vec::from_iter(row.prompt.iter().map(|message| message.role.clone()));
        let is_plain =
            row.chat.is_none() && inputs == TemplateInputs::default() && !roles.iter().any(|role| role == "assistant");
        if is_plain && !self.checked_role_lists.insert(roles) {
            return Ok(false);
        }
        tokenizer.require_whole_prompt(row, inputs)
    }

    /// Returns a cheap estimate of a prompt's length if that is safely below the limit. Any other row has to be
    /// tokenized.
    fn estimate_short_prompt(&mut self, row: &Row) -> Result<Option<usize>> {
        if self.is_offline || !row.needs_chat_template() {
            return Ok(None);
        }
        let limit = self.preprocessor.prompt_limit(self.preprocessor.data.max_response_length)?;
        let estimate = self.estimator.estimate(row, limit)?;
        Ok(estimate.filter(|&length| length > 0 && length + length / 4 + 8 <= limit))
    }

    /// Adds a row's example, or the two examples of a pair, to the statistics.
    fn record_examples(&mut self, examples: &[Example], changes: &RowChanges) {
        // Both sides of a pair go into the same micro-batch, which holds their common prefix once.
        let first = &examples[0];
        let last = &examples[examples.len() - 1];
        let common_prefix = first.prompt.iter().zip(&last.prompt).take_while(|(a, b)| a == b).count();
        let prompt_tokens = first.prompt.len() + last.prompt.len() - common_prefix;
        let response_length = |example: &Example| match &example.stored {
            Some(stored) => stored.tokens.len(),
            None => self.preprocessor.data.max_response_length,
        };
        let response_tokens = examples.iter().map(response_length).sum();

        let stats = &mut self.stats;
        stats.add_lengths(prompt_tokens, response_tokens);
        stats.count_if(changes.is_prompt_truncated, RowWarning::TruncatedPrompt);
        stats.count_if(changes.is_response_truncated, RowWarning::TruncatedResponse);
        stats.count_if(changes.lacks_special_tokens, RowWarning::LacksSpecialTokens);
        stats.count_if(changes.drops_reasoning, RowWarning::DroppedReasoning);
        if let Some(stored) = &first.stored {
            stats.rows_with_log_probs += usize::from(stored.rollout_log_probs.is_some());
            let uid_or_prompt = first.row.uid.as_deref().ok_or(&first.prompt);
            stats.group_keys.push(BuildHasherDefault::<DefaultHasher>::new().hash_one(uid_or_prompt));
        }
    }
}
