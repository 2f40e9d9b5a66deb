//! Where one reward writes its result for each response of a batch, from any number of threads.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, anyhow};
use rlhf_dist::interrupt;
use rlhf_track::console::{Bar, masked, one_line};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The detail that is the answer which was given, as in verl. It is voted on, and not averaged.
pub const ANSWER: &str = "pred";
/// Every rank holds every response's notes.
const NOTE_CHARACTERS: usize = 2000;

#[derive(Default, Serialize, Deserialize)]
pub struct Scored {
    pub score: f64,
    pub details: Vec<(String, f64)>,
    pub answer: Option<String>,
    /// The details that are text, such as a judge's reasons.
    pub notes: Vec<(String, String)>,
    /// Whether the reward does not apply to this response, and so has no score.
    pub is_waived: bool,
}

impl Scored {
    /// From a number, or an object with a `score`. Its other numbers are details, and its texts notes.
    pub fn from_json(value: &Value) -> Result<Self> {
        let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
        let score = number(value.get("score").unwrap_or(value));
        let shown = || one_line(&value.to_string(), 200);
        let score = score.with_context(|| {
            format!("it gave {}, not a finite number or an object with one as its `score`", shown())
        })?;
        let fields = value.as_object().into_iter().flatten().filter(|(name, _)| *name != ANSWER);
        let details =
            fields.filter_map(|(name, value)| Some((name.clone(), number(value).filter(|&x| (x as f32).is_finite())?)));
        let texts = value.as_object().into_iter().flatten();
        let notes = texts.filter_map(|(name, value)| Some(note(name, value.as_str()?))).collect();
        let answer = value.get(ANSWER).map(|answer| masked(&answer.to_string()));
        // As in verl, the `score` of an object is a detail too.
        Ok(Self { score, details: details.collect(), answer, notes, is_waived: false })
    }
}

pub fn note(name: &str, text: &str) -> (String, String) {
    (name.into(), masked(text).chars().take(NOTE_CHARACTERS).collect())
}

pub struct Sheet {
    outcomes: Vec<OnceLock<Result<Scored>>>,
    failed: AtomicUsize,
    allowed: usize,
    bar: Bar,
}

impl Sheet {
    pub fn new(count: usize, allowed_failures: usize) -> Self {
        let outcomes = std::iter::repeat_with(OnceLock::new).take(count).collect();
        Self { outcomes, failed: AtomicUsize::new(0), allowed: allowed_failures, bar: Bar::new("scoring", count) }
    }

    pub fn record(&self, at: usize, outcome: Result<Scored>) {
        self.failed.fetch_add(outcome.is_err().into(), Ordering::Relaxed);
        self.outcomes[at].get_or_init(|| outcome);
        self.bar.advance(1);
    }

    /// The outcome of one call, which has an outcome for each of `places` unless it failed whole.
    pub fn record_all(&self, places: &[usize], outcomes: Result<Vec<Result<Scored>>>, failure: &str) {
        let outcomes = outcomes.unwrap_or_else(|error| places.iter().map(|_| Err(anyhow!("{error:#}"))).collect());
        places.iter().zip(outcomes).for_each(|(&at, outcome)| self.record(at, outcome.context(failure.to_owned())));
    }

    /// Whether few enough have failed for the rest to matter.
    pub fn is_open(&self) -> bool {
        self.failed.load(Ordering::Relaxed) <= self.allowed
    }

    /// Gives each of `jobs` to the next free worker. It stops early once too many have failed, so that a reward that
    /// always hangs does not cost a timeout for every row.
    pub fn share_out<W: Send>(
        &self,
        workers: &mut [W],
        jobs: usize,
        work: impl Fn(&mut W, usize) + Sync,
    ) -> Result<()> {
        let next = AtomicUsize::new(0);
        let take_jobs = |worker: &mut W| {
            let is_open = |&job: &usize| job < jobs && self.is_open();
            while let Some(job) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(is_open) {
                interrupt::check()?;
                work(worker, job);
            }
            anyhow::Ok(())
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                workers.iter_mut().take(jobs).map(|worker| scope.spawn(|| take_jobs(worker))).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().map_err(|_| anyhow!("a reward's thread panicked"))?)
        })?;
        // A job that an interrupt cut short is no failure of the reward.
        interrupt::check()
    }

    /// `None` for a response that was never reached.
    pub fn finish(self) -> impl Iterator<Item = Option<Result<Scored>>> {
        self.outcomes.into_iter().map(OnceLock::into_inner)
    }
}
