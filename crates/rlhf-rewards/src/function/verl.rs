//! Calls a function in verl's form, once for each response.

use anyhow::{Context, Error, Result};
use rlhf_data::Episode;
use rlhf_dist::interrupt;
use rlhf_process::python::{Interpreter, reply_result, timeout_message};
use serde_json::{Value, json};

use super::PythonReward;
use crate::arguments::compute_score_arguments;
use crate::outcomes::{Outcomes, RewardOutput};

/// The calls for one batch, which the workers share.
struct BatchCalls<'a> {
    function: &'a PythonReward,
    episodes: &'a [&'a Episode],
    policy_steps: usize,
    /// How many calls of an async function each worker runs concurrently.
    worker_concurrency: usize,
    outcomes: &'a Outcomes,
}

/// A worker hung or died.
struct WorkerFailure {
    /// The indices of the episodes whose calls had not returned.
    unfinished: Vec<usize>,
    error: Error,
}

impl PythonReward {
    pub(super) fn score_each(&self, episodes: &[&Episode], policy_steps: usize, outcomes: &Outcomes) -> Result<()> {
        let mut slots = self.pool.slots();
        // A worker takes one call of an ordinary function at a time. It takes its whole share of the calls of an async
        // function in one job, and runs them concurrently.
        let worker_count = if self.info.is_async { slots.len().min(self.concurrency) } else { slots.len() };
        let job_size = if self.info.is_async { episodes.len().div_ceil(worker_count).max(1) } else { 1 };
        let worker_concurrency = (self.concurrency / worker_count).max(1);
        let calls = BatchCalls { function: self, episodes, policy_steps, worker_concurrency, outcomes };

        let indices = Vec::from_iter(0..episodes.len());
        let jobs: Vec<&[usize]> = indices.chunks(job_size).collect();
        outcomes.run_jobs(&mut slots[..worker_count], jobs.len(), |slot, job| calls.run_job(slot, jobs[job]))
    }

    fn arguments(&self, episode: &Episode, policy_steps: usize) -> Value {
        let row = &episode.example.row;
        let mut arguments = compute_score_arguments(episode);
        self.manager_keys.add_to(&mut arguments["extra_info"], episode, policy_steps);
        if self.info.takes_prompt {
            arguments["prompt"] = row.messages().into();
        }
        for name in &self.info.columns {
            arguments[name] = row.all_columns().get(name).cloned().into();
        }
        arguments
    }
}

impl BatchCalls<'_> {
    fn run_job(&self, slot: &mut Option<Interpreter>, indices: &[usize]) {
        let Err(failure) = self.call(slot, indices) else { return };
        if let [index] = failure.unfinished[..] {
            self.outcomes.record(index, Err(failure.error));
            return;
        }
        // Any one of the unfinished calls may have blocked the others, so each is retried alone.
        for index in failure.unfinished {
            if self.outcomes.has_too_many_failures() || interrupt::check().is_err() {
                return;
            }
            if let Err(failure) = self.call(slot, &[index]) {
                self.outcomes.record(index, Err(failure.error));
            }
        }
    }

    /// Sends the calls for the episodes at `indices` to one worker, and records each outcome as it arrives.
    fn call(&self, slot: &mut Option<Interpreter>, indices: &[usize]) -> Result<(), WorkerFailure> {
        let function = self.function;
        let timeout = function.timeout;
        let calls: Vec<Value> =
            indices.iter().map(|&index| function.arguments(self.episodes[index], self.policy_steps)).collect();
        // Each call's entry holds its episode's index until the call returns.
        let mut pending: Vec<Option<usize>> = indices.iter().copied().map(Some).collect();
        let result = function.pool.with_worker(slot, |worker| {
            worker.send(&json!({"function": function.index, "calls": calls, "concurrency": self.worker_concurrency}));
            for _ in indices {
                let reply = worker.receive(timeout)?.with_context(|| timeout_message(timeout, "reward.timeout"))?;
                let entry = reply["index"].as_u64().and_then(|call| pending.get_mut(call as usize));
                let index = entry.and_then(Option::take).context("its reply matches no call")?;
                function.pool.show_printed(&reply, self.episodes[index]);
                let outcome = reply_result(&reply).and_then(RewardOutput::from_json);
                self.outcomes.record(index, outcome.with_context(|| function.error_context()));
                interrupt::check()?;
            }
            Ok(())
        });
        result.map_err(|error| WorkerFailure {
            unfinished: pending.into_iter().flatten().collect(),
            error: error.context(function.error_context()),
        })
    }
}
