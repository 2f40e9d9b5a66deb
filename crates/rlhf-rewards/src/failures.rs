//! Decides how many rewards may fail, and what happens to the responses whose reward does.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use rlhf_data::{Episode, Score};
use rlhf_settings::Reward;
use rlhf_track::console::{self, one_line};

/// How many of a batch's failures are printed. The others are only counted.
const MAX_PRINTED_FAILURES: usize = 10;
const MAX_PRINTED_TOOL_ERRORS: usize = 3;

/// The message of each failure, by the episode's index in the batch.
pub(crate) type Failures = BTreeMap<usize, String>;

/// The responses over which `reward.max_failed` is counted: those of a training step, a validation or `rlhf rollout`.
/// The last two are scored in several batches.
pub struct ScoringRound {
    /// The number of training steps that the policy had taken when it sampled the responses.
    pub(crate) policy_steps: usize,
    /// The number of failures in the batches so far.
    pub failed: usize,
    /// The number of responses that need a score, over all batches.
    responses: usize,
    max_failed: f64,
    on_failure: OnFailure,
}

/// What happens to a response whose reward fails.
#[derive(Clone, Copy, PartialEq)]
enum OnFailure {
    Drop,
    /// It gets `reward.failure_score`.
    UseScore(f64),
    /// It is marked, and the validation metrics give it the lowest score of any response.
    CountAsWrong,
}

/// Whether a training step would stop if `failed` of its `responses` had to be dropped. `max_failed` is the fraction
/// that `reward.max_failed` allows.
pub fn too_many_failures(failed: usize, responses: usize, max_failed: f64) -> bool {
    let round = ScoringRound { policy_steps: 0, failed: 0, responses, max_failed, on_failure: OnFailure::Drop };
    failed > round.remaining_failures(responses)
}

impl ScoringRound {
    pub fn training(settings: &Reward, policy_steps: usize, responses: usize) -> Self {
        let on_failure = settings.failure_score.map_or(OnFailure::Drop, OnFailure::UseScore);
        Self { policy_steps, failed: 0, responses, max_failed: settings.max_failed, on_failure }
    }

    pub fn validation(settings: &Reward, policy_steps: usize, responses: usize) -> Self {
        Self { on_failure: OnFailure::CountAsWrong, ..Self::training(settings, policy_steps, responses) }
    }

    /// Returns how many failures the next batch may have.
    pub(crate) fn remaining_failures(&self, batch_size: usize) -> usize {
        let mut allowed = (self.max_failed * self.responses as f64) as usize;
        if self.on_failure == OnFailure::Drop {
            // At least one response must remain.
            allowed = allowed.min(self.responses.max(batch_size).saturating_sub(1));
        }
        allowed - self.failed
    }

    /// Returns an error if `batch` has more failures than the round allows.
    pub(crate) fn check(&self, failures: &Failures, batch: &[Episode]) -> Result<()> {
        if let Some((&index, message)) = failures.first_key_value()
            && failures.len() > self.remaining_failures(batch.len())
        {
            bail!(
                "the {} failed for at least {} of {} responses, more than reward.max_failed={} allows. The first \
                 failure: {message}",
                what_failed(&batch[index]),
                self.failed + failures.len(),
                self.responses,
                self.max_failed,
            );
        }
        Ok(())
    }

    /// Prints a few of a batch's tool errors. They are not failures: the model read the error, and the episode
    /// continued.
    pub(crate) fn warn_about_tool_errors(&self, batch: &[Episode]) {
        let mut errors = Vec::new();
        for episode in batch {
            if let Some(conversation) = &episode.conversation
                && let Some(error) = conversation.call_errors.first()
            {
                errors.push((&episode.example.row.origin, error));
            }
        }
        for (origin, error) in errors.iter().take(MAX_PRINTED_TOOL_ERRORS) {
            console::warn(format!(
                "{origin}: a call failed, as in {} of {} episodes: {}",
                errors.len(),
                batch.len(),
                one_line(error, 500)
            ));
        }
    }

    /// Reports the failed episodes, and drops them or replaces their scores.
    pub(crate) fn apply_failures(&mut self, batch: &mut Vec<Episode>, failures: &Failures) {
        self.warn_about_failures(batch, failures);
        let value = match self.on_failure {
            OnFailure::UseScore(score) => score,
            OnFailure::Drop | OnFailure::CountAsWrong => 0.0,
        };
        for &index in failures.keys() {
            // This also discards what the episode's other rewards gave it.
            batch[index].score = Score { value, has_failed: true, ..Score::default() };
        }
        if self.on_failure == OnFailure::Drop {
            batch.retain(|episode| !episode.score.has_failed);
        }
        self.failed += failures.len();
    }

    fn warn_about_failures(&self, batch: &[Episode], failures: &Failures) {
        for (number, (&index, message)) in failures.iter().take(MAX_PRINTED_FAILURES).enumerate() {
            let episode = &batch[index];
            let consequence = match self.on_failure {
                OnFailure::CountAsWrong => "counts as wrong".into(),
                // An episode without tokens cannot be trained on, whatever its score.
                OnFailure::UseScore(score) if !episode.tokens.is_empty() => {
                    format!("scores {score} (reward.failure_score)")
                }
                OnFailure::UseScore(_) | OnFailure::Drop => "is left out".into(),
            };
            let (cause, traceback) = message.split_once('\n').unwrap_or((message, ""));
            let mut warning = format!(
                "a response {consequence}, since its {} failed: {}",
                what_failed(episode),
                one_line(cause, 2000)
            );
            // Only the first failure is printed with its traceback.
            if number == 0 && !traceback.is_empty() {
                warning += &format!("\n{traceback}");
            }
            console::warn(warning);
        }
        if failures.len() > MAX_PRINTED_FAILURES {
            console::warn(format!("and {} more responses failed", failures.len() - MAX_PRINTED_FAILURES));
        }
    }
}

fn what_failed(episode: &Episode) -> &'static str {
    match &episode.conversation {
        Some(conversation) if conversation.failure.is_some() => "episode",
        _ => "reward",
    }
}
