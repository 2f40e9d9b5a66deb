//! Collects one reward's outcome for each response of a batch, from any number of threads.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, anyhow, bail};
use rlhf_dist::interrupt;
use rlhf_track::console::{Bar, masked, one_line};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The detail that holds the answer which a reward extracted, as in verl. It is used for majority voting, and is not
/// averaged.
pub const ANSWER_KEY: &str = "pred";
/// Notes are kept short, because every rank holds the notes of every response.
const MAX_NOTE_CHARACTERS: usize = 2000;

/// What one reward returns for one response.
#[derive(Default, Serialize, Deserialize)]
pub struct RewardOutput {
    pub score: f64,
    /// Further numbers by name, which are reported as metrics.
    pub details: Vec<(String, f64)>,
    pub answer: Option<String>,
    /// Texts by name, such as a judge's reason.
    pub notes: Vec<(String, String)>,
    /// Whether the reward does not apply to this response, and so gives no score.
    pub abstains: bool,
}

impl RewardOutput {
    /// Reads a number, or an object with a `score`. An object's numbers become details and its strings become notes. As
    /// in verl, the details include `score` itself.
    pub fn from_json(value: &Value) -> Result<Self> {
        let Some(score) = as_number(value.get("score").unwrap_or(value)) else {
            let shown = one_line(&value.to_string(), 200);
            bail!("it gave {shown}, not a finite number or an object with one as its `score`");
        };
        let mut output = Self { score, ..Self::default() };
        for (name, field) in value.as_object().into_iter().flatten() {
            if let Some(text) = field.as_str() {
                output.notes.push(note(name, text));
            }
            if name == ANSWER_KEY {
                output.answer = Some(masked(&field.to_string()));
            } else if let Some(number) = as_number(field)
                && (number as f32).is_finite()
            {
                output.details.push((name.clone(), number));
            }
        }
        Ok(output)
    }

    /// Raises the score, and also the detail that repeats it.
    pub(crate) fn add_to_score(&mut self, amount: f64) {
        self.score += amount;
        for (_, value) in self.details.iter_mut().filter(|(name, _)| name == "score") {
            *value += amount;
        }
    }
}

fn as_number(value: &Value) -> Option<f64> {
    value.as_f64().or(value.as_bool().map(f64::from))
}

/// Builds a note from `text`, with its secrets masked and its length limited.
pub fn note(name: &str, text: &str) -> (String, String) {
    (name.into(), masked(text).chars().take(MAX_NOTE_CHARACTERS).collect())
}

pub struct Outcomes {
    slots: Vec<OnceLock<Result<RewardOutput>>>,
    failures: AtomicUsize,
    max_failures: usize,
    bar: Bar,
}

impl Outcomes {
    pub fn new(count: usize, max_failures: usize) -> Self {
        let slots = std::iter::repeat_with(OnceLock::new).take(count).collect();
        Self { slots, failures: AtomicUsize::new(0), max_failures, bar: Bar::new("scoring", count) }
    }

    pub fn record(&self, index: usize, outcome: Result<RewardOutput>) {
        if outcome.is_err() {
            self.failures.fetch_add(1, Ordering::Relaxed);
        }
        self.slots[index].get_or_init(|| outcome);
        self.bar.advance(1);
    }

    /// Records the result of one call that scored all of `indices`. If the call failed, they all fail. `error_context`
    /// is put before the message of each failure.
    pub fn record_call(&self, indices: &[usize], result: Result<Vec<Result<RewardOutput>>>, error_context: &str) {
        let outcomes = match result {
            Ok(outcomes) => outcomes,
            Err(error) => indices.iter().map(|_| Err(anyhow!("{error:#}"))).collect(),
        };
        for (&index, outcome) in indices.iter().zip(outcomes) {
            self.record(index, outcome.with_context(|| error_context.to_owned()));
        }
    }

    /// Whether so many responses have failed that the run will stop, so that scoring the others is pointless.
    pub fn has_too_many_failures(&self) -> bool {
        self.failures.load(Ordering::Relaxed) > self.max_failures
    }

    /// Runs the jobs `0..job_count` concurrently, with a thread for each worker. It stops early after too many
    /// failures, so that a reward that always hangs does not cost a timeout for every row.
    pub fn run_jobs<W: Send>(
        &self,
        workers: &mut [W],
        job_count: usize,
        run_job: impl Fn(&mut W, usize) + Sync,
    ) -> Result<()> {
        let next_job = AtomicUsize::new(0);
        let work = |worker: &mut W| -> Result<()> {
            loop {
                let job = next_job.fetch_add(1, Ordering::Relaxed);
                if job >= job_count || self.has_too_many_failures() {
                    return Ok(());
                }
                interrupt::check()?;
                run_job(worker, job);
            }
        };
        std::thread::scope(|scope| -> Result<()> {
            let threads: Vec<_> =
                workers.iter_mut().take(job_count).map(|worker| scope.spawn(|| work(worker))).collect();
            for thread in threads {
                thread.join().map_err(|_| anyhow!("a reward's thread panicked"))??;
            }
            Ok(())
        })?;
        // A job that an interrupt cut short must not be reported as a failure of the reward.
        interrupt::check()
    }

    /// Returns each response's outcome, or `None` if scoring stopped before it.
    pub fn finish(self) -> impl Iterator<Item = Option<Result<RewardOutput>>> {
        self.slots.into_iter().map(OnceLock::into_inner)
    }
}
