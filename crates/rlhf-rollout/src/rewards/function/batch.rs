//! Calls a function in TRL's form, once for a whole batch, since it may compare responses.

use anyhow::{Context, Result};
use rlhf_data::{Episode, Tokenizer, grouped, numbered};
use rlhf_dist::interrupt;
use rlhf_process::python::{result, timed_out};
use rlhf_track::console;
use serde_json::{Map, Value, json};

use super::Function;
use crate::rewards::sheet::{Scored, Sheet};

/// The columns that TRL does not pass on.
pub const WITHHELD: [&str; 3] = ["prompt", "completion", "completion_ids"];

impl Function {
    pub(super) fn score_batch(
        &self,
        batch: &[&Episode],
        steps: usize,
        tokenizer: &Tokenizer,
        sheet: &Sheet,
    ) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let mut workers = self.pool.workers();
        let state = json!({
            "global_step": steps,
            "max_steps": self.total_steps,
            "epoch": steps as f64 / self.steps_per_epoch as f64,
            "num_train_epochs": self.total_steps.div_ceil(self.steps_per_epoch),
        });
        let mut call = |places: &[usize]| {
            let members: Vec<&Episode> = places.iter().map(|&at| batch[at]).collect();
            let request =
                json!({"function": self.index, "batch": self.columns_of(&members, tokenizer)?, "state": state});
            let limit = self.timeout * members.len() as u32;
            let reply = self.pool.with(&mut workers[0], |worker| {
                worker.send(&request);
                worker.reply(limit)?.with_context(|| timed_out(limit, "reward.timeout for each response"))
            });
            reply.inspect(|reply| self.pool.show_printed(reply, members[0]))
        };
        let record = |places: &[usize], reply: Result<Value>| {
            let scored = |score: &Value| match score {
                Value::Null => Ok(Scored { is_waived: true, ..Scored::default() }),
                score => Scored::from_json(score),
            };
            let scores =
                reply.and_then(|reply| Ok(result(&reply)?.as_array().into_iter().flatten().map(scored).collect()));
            sheet.record_all(places, scores, &self.failure());
        };

        let all = Vec::from_iter(0..batch.len());
        let reply = call(&all);
        let groups = grouped(numbered(batch.iter().map(|episode| episode.group)), 0..);
        match reply.as_ref().map(result) {
            Ok(Err(error)) if groups.len() > 1 => {
                console::warn(format!("{} on a batch, so it gets each group alone: {error}", self.failure()));
                for group in groups.iter().take_while(|_| sheet.is_open()) {
                    interrupt::check()?;
                    record(group, call(group));
                }
            }
            _ => record(&all, reply),
        }
        Ok(())
    }

    /// Each argument as a list, with None where a row lacks a column.
    fn columns_of(&self, members: &[&Episode], tokenizer: &Tokenizer) -> Result<Map<String, Value>> {
        let rows: Vec<_> = members.iter().map(|episode| episode.example.row.all_columns()).collect();
        let column = |name: &String| (name.clone(), rows.iter().map(|row| row.get(name).cloned()).collect());
        let mut columns: Map<_, _> =
            self.columns.iter().filter(|name| !WITHHELD.contains(&&***name)).map(column).collect();
        let (prompts, completions): (Vec<Value>, Vec<Value>) =
            members.iter().map(|episode| prompt_and_completion(episode, tokenizer)).collect::<Result<_>>()?;
        columns.insert("prompts".into(), prompts.into());
        columns.insert("completions".into(), completions.into());
        columns.insert("completion_ids".into(), members.iter().map(|episode| &episode.tokens[..]).collect());
        Ok(columns)
    }
}

/// Both are text if the row's prompt is, and else lists of messages.
fn prompt_and_completion(episode: &Episode, tokenizer: &Tokenizer) -> Result<(Value, Value)> {
    let Episode { example, text, conversation, .. } = episode;
    let messages = example.row.messages();
    Ok(if let Some(all) = conversation.as_ref().map(|conversation| &conversation.messages) {
        let is_reply = |message: &&Value| message["role"] == "assistant";
        let mut replies = (0..all.len()).filter(|&at| is_reply(&&all[at]));
        let first = replies.nth(messages.iter().filter(is_reply).count()).unwrap_or(all.len());
        (all[..first].into(), all[first..].into())
    } else if example.row.is_bare_prompt || messages.is_empty() {
        (example.question(tokenizer)?.into(), text.as_str().into())
    } else {
        (messages.into(), json!([{"role": "assistant", "content": text}]))
    })
}
