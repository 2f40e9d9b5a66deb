//! Calls a function in TRL's form. It gets the whole batch in one call, because it may compare responses.

use anyhow::{Context, Result};
use rlhf_data::{Episode, Tokenizer, dense_ids, split_by_id};
use rlhf_dist::interrupt;
use rlhf_process::python::{reply_result, timeout_message};
use rlhf_track::console;
use serde_json::{Map, Value, json};

use super::PythonReward;
use crate::outcomes::{Outcomes, RewardOutput};
use crate::transcript::prompt_message_count;

/// TRL does not pass these columns to reward functions.
pub const RESERVED_COLUMNS: [&str; 3] = ["prompt", "completion", "completion_ids"];

impl PythonReward {
    pub(super) fn score_batch(
        &self,
        episodes: &[&Episode],
        policy_steps: usize,
        tokenizer: &Tokenizer,
        outcomes: &Outcomes,
    ) -> Result<()> {
        if episodes.is_empty() {
            return Ok(());
        }
        let error_context = self.error_context();
        let reply = self.call_with_batch(episodes, policy_steps, tokenizer);
        let groups: Vec<Vec<usize>> = split_by_id(dense_ids(episodes.iter().map(|episode| episode.group)), 0..);

        // If the function raised an exception, retry it on each group, so that one bad response does not fail them all.
        if let Ok(reply) = &reply
            && let Err(error) = reply_result(reply)
            && groups.len() > 1
        {
            console::warn(format!("{error_context} on a batch, so it is retried on each group separately: {error}"));
            for group in &groups {
                if outcomes.has_too_many_failures() {
                    break;
                }
                interrupt::check()?;
                let members: Vec<&Episode> = group.iter().map(|&index| episodes[index]).collect();
                let reply = self.call_with_batch(&members, policy_steps, tokenizer);
                outcomes.record_call(group, reply.and_then(parse_scores), &error_context);
            }
        } else {
            let indices = Vec::from_iter(0..episodes.len());
            outcomes.record_call(&indices, reply.and_then(parse_scores), &error_context);
        }
        Ok(())
    }

    /// Calls the function in the first worker, and returns the worker's reply.
    fn call_with_batch(&self, episodes: &[&Episode], policy_steps: usize, tokenizer: &Tokenizer) -> Result<Value> {
        let trainer_state = json!({
            "global_step": policy_steps,
            "max_steps": self.total_steps,
            "epoch": policy_steps as f64 / self.steps_per_epoch as f64,
            "num_train_epochs": self.total_steps.div_ceil(self.steps_per_epoch),
        });
        let batch = self.batch_arguments(episodes, tokenizer)?;
        let request = json!({"function": self.index, "batch": batch, "state": trainer_state});
        let timeout = self.timeout * episodes.len() as u32;
        let reply = self.pool.with_worker(&mut self.pool.slots()[0], |worker| {
            worker.send(&request);
            worker.receive(timeout)?.with_context(|| timeout_message(timeout, "reward.timeout for each response"))
        })?;
        self.pool.show_printed(&reply, episodes[0]);
        Ok(reply)
    }

    /// Builds the keyword arguments. Each is a list with one value per episode, which is null if the row lacks the
    /// column.
    fn batch_arguments(&self, episodes: &[&Episode], tokenizer: &Tokenizer) -> Result<Map<String, Value>> {
        let rows: Vec<_> = episodes.iter().map(|episode| episode.example.row.all_columns()).collect();
        let mut arguments = Map::new();
        for name in &self.dataset_columns {
            if !RESERVED_COLUMNS.contains(&name.as_str()) {
                arguments.insert(name.clone(), rows.iter().map(|row| row.get(name).cloned()).collect());
            }
        }
        let (prompts, completions): (Vec<Value>, Vec<Value>) =
            episodes.iter().map(|episode| prompt_and_completion(episode, tokenizer)).collect::<Result<_>>()?;
        arguments.insert("prompts".into(), prompts.into());
        arguments.insert("completions".into(), completions.into());
        arguments.insert("completion_ids".into(), episodes.iter().map(|episode| &episode.tokens[..]).collect());
        Ok(arguments)
    }
}

/// Reads a reply's list of scores. As in TRL, `None` means that the function does not apply to the response.
fn parse_scores(reply: Value) -> Result<Vec<Result<RewardOutput>>> {
    let parse = |score: &Value| match score {
        Value::Null => Ok(RewardOutput { abstains: true, ..RewardOutput::default() }),
        score => RewardOutput::from_json(score),
    };
    Ok(reply_result(&reply)?.as_array().into_iter().flatten().map(parse).collect())
}

/// Returns both as lists of messages, or as text if the row's prompt is plain text.
fn prompt_and_completion(episode: &Episode, tokenizer: &Tokenizer) -> Result<(Value, Value)> {
    let example = &episode.example;
    let row_messages = example.row.messages();
    if let Some(conversation) = &episode.conversation {
        let messages = &conversation.messages;
        let prompt_count = prompt_message_count(messages, &row_messages).unwrap_or(messages.len());
        Ok((messages[..prompt_count].into(), messages[prompt_count..].into()))
    } else if example.row.is_bare_prompt || row_messages.is_empty() {
        Ok((example.question(tokenizer)?.into(), episode.text.as_str().into()))
    } else {
        Ok((row_messages.into(), json!([{"role": "assistant", "content": episode.text}])))
    }
}
