//! Calls a function in verl's form, once for each response.

use anyhow::{Context, Result};
use rlhf_data::Episode;
use rlhf_dist::interrupt;
use rlhf_process::python::{Interpreter, result, timed_out};
use serde_json::{Value, json};

use super::Function;
use crate::rewards::sheet::{Scored, Sheet};

impl Function {
    pub(super) fn score_each(&self, batch: &[&Episode], steps: usize, sheet: &Sheet) -> Result<()> {
        let mut all = self.pool.workers();
        let count = if self.found.is_async { all.len().min(self.at_once) } else { all.len() };
        let share = if self.found.is_async { batch.len().div_ceil(count).max(1) } else { 1 };
        let places = Vec::from_iter(0..batch.len());
        let at_once = (self.at_once / count).max(1);
        let jobs: Vec<&[usize]> = places.chunks(share).collect();

        // Makes these calls. If the worker hangs or dies, gives those that had not ended, and why.
        let call = |slot: &mut Option<Interpreter>, wanted: &[usize]| {
            let mut open: Vec<Option<usize>> = wanted.iter().copied().map(Some).collect();
            let calls: Vec<Value> = wanted.iter().map(|&at| self.arguments_for(batch[at], steps)).collect();
            let outcome = self.pool.with(slot, |worker| {
                worker.send(&json!({"function": self.index, "calls": calls, "at_once": at_once}));
                for _ in wanted {
                    let reply =
                        worker.reply(self.timeout)?.with_context(|| timed_out(self.timeout, "reward.timeout"))?;
                    let at = reply["at"].as_u64().and_then(|call| open.get_mut(call as usize)?.take());
                    let at = at.context("its reply is to no call")?;
                    self.pool.show_printed(&reply, batch[at]);
                    sheet.record(at, result(&reply).and_then(Scored::from_json).with_context(|| self.failure()));
                    interrupt::check()?;
                }
                Ok(())
            });
            outcome.err().map(|error| (Vec::from_iter(open.into_iter().flatten()), error.context(self.failure())))
        };
        sheet.share_out(&mut all[..count], jobs.len(), |slot, job| match call(slot, jobs[job]) {
            Some((open, error)) if open.len() == 1 => sheet.record(open[0], Err(error)),
            // Any of them may have held up the others, so each gets a try alone.
            Some((open, _)) => {
                for at in open.into_iter().take_while(|_| sheet.is_open() && interrupt::check().is_ok()) {
                    call(slot, &[at]).into_iter().for_each(|(_, error)| sheet.record(at, Err(error)));
                }
            }
            None => {}
        })
    }

    fn arguments_for(&self, episode: &Episode, steps: usize) -> Value {
        let mut arguments = self.arguments.for_function(episode, steps);
        let row = &episode.example.row;
        if self.found.takes_prompt {
            arguments["prompt"] = row.messages().into();
        }
        for name in &self.found.columns {
            arguments[name] = row.all_columns().get(name).cloned().into();
        }
        arguments
    }
}
