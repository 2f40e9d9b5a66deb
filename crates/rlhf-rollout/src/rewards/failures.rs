//! What becomes of the responses whose reward fails, and how many may.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rlhf_data::{Episode, Score};
use rlhf_settings::Reward;
use rlhf_track::console::{self, one_line};

/// Failures that are reported in full for one batch. The rest are counted.
const MOST_REPORTED: usize = 10;
const MOST_CALLS_REPORTED: usize = 3;

/// A step's batch, a validation or a rollout. The last two are scored a part at a time.
pub struct Round {
    /// That the weights which respond have taken.
    pub steps: usize,
    /// In the parts so far.
    pub failed: usize,
    /// That need a score, in all parts.
    responses: usize,
    max_failed: f64,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    LeftOut,
    Scored(f64),
    /// Left to [`ValidationScores`](crate::scores::ValidationScores), which knows the others' scores.
    Lowest,
}

impl Round {
    pub fn training(reward: &Reward, steps: usize, responses: usize) -> Self {
        let fate = reward.failure_score.map_or(Fate::LeftOut, Fate::Scored);
        Self { steps, failed: 0, responses, max_failed: reward.max_failed, fate }
    }

    pub fn validation(reward: &Reward, steps: usize, responses: usize) -> Self {
        Self { fate: Fate::Lowest, ..Self::training(reward, steps, responses) }
    }

    /// The failures that the next part, of this size, may have.
    pub(super) fn allowed(&self, size: usize) -> usize {
        let allowed = (self.max_failed * self.responses as f64) as usize;
        // One must be left.
        let most = if self.fate == Fate::LeftOut { self.responses.max(size).saturating_sub(1) } else { allowed };
        allowed.min(most) - self.failed
    }

    /// `failures` are the messages for a part, by position.
    pub(super) fn check(&self, failures: &BTreeMap<usize, String>, part: &[Episode]) -> Result<()> {
        ensure!(
            failures.len() <= self.allowed(part.len()),
            "the {} failed for at least {} of {} responses, more than reward.max_failed={} allows. The first \
             failure: {}",
            failures.keys().next().map_or("", |&at| what_failed(&part[at])),
            self.failed + failures.len(),
            self.responses,
            self.max_failed,
            failures.values().next().map_or("", String::as_str)
        );
        Ok(())
    }

    /// The model has read these errors, and its episodes went on.
    pub(super) fn report_calls(&self, part: &[Episode]) {
        let first = |episode: &'_ Episode| {
            Some((episode.example.row.origin.to_string(), episode.conversation.as_ref()?.call_errors.first()?.clone()))
        };
        let errors: Vec<_> = part.iter().filter_map(first).collect();
        for (origin, error) in errors.iter().take(MOST_CALLS_REPORTED) {
            console::warn(format!(
                "{origin}: a call failed, as in {} of {} episodes: {}",
                errors.len(),
                part.len(),
                one_line(error, 500)
            ));
        }
    }

    pub(super) fn settle(&mut self, batch: &mut Vec<Episode>, failures: &BTreeMap<usize, String>) {
        let (fate, score) = match self.fate {
            Fate::LeftOut => ("is left out".into(), 0.0),
            Fate::Scored(score) => (format!("scores {score} (reward.failure_score)"), score),
            Fate::Lowest => ("counts as wrong".into(), 0.0),
        };
        for (&at, failure) in failures.iter().take(MOST_REPORTED) {
            let is_empty = batch[at].tokens.is_empty() && self.fate != Fate::Lowest;
            let fate = if is_empty { "is left out" } else { &fate };
            let what = what_failed(&batch[at]);
            // One traceback is enough.
            let is_first = failures.keys().next() == Some(&at);
            let (cause, origin) = failure.split_once('\n').unwrap_or((failure, ""));
            let origin = if is_first && !origin.is_empty() { format!("\n{origin}") } else { String::new() };
            console::warn(format!("a response {fate}, since its {what} failed: {}{origin}", one_line(cause, 2000)));
        }
        if failures.len() > MOST_REPORTED {
            console::warn(format!("and likewise {} more", failures.len() - MOST_REPORTED));
        }
        for &at in failures.keys() {
            // What earlier rewards gave it is void.
            batch[at].score = Score { value: score, has_failed: true, ..Score::default() };
        }
        batch.retain(|episode| !episode.score.has_failed || self.fate != Fate::LeftOut);
        self.failed += failures.len();
    }
}

fn what_failed(episode: &Episode) -> &'static str {
    if episode.conversation.as_ref().is_some_and(|it| it.failure.is_some()) { "episode" } else { "reward" }
}
