//! Scores a batch with every reward, and adds the scores up by weight.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rlhf_data::{Conversation, Episode, Tokenizer};
use rlhf_track::Metrics;
use rlhf_track::statistics::mean;

use crate::failures::{Failures, ScoringRound};
use crate::outcomes::RewardOutput;
use crate::rewards::{RewardTerm, Rewards};
use crate::scorer::{Scorer, ScoringContext};

const NO_TASK_SCORE: &str = "the agent or environment gave no score, and the run has no reward of its own; return a \
    score, or name a reward";
const ALL_ABSTAINED: &str = "every reward function gave None for it; have one of them give a score";

/// The values of each `reward/` metric, over the episodes that have one.
type MetricValues = BTreeMap<String, Vec<f64>>;

impl Rewards {
    /// Scores one batch of `round`, which decides what happens to the episodes whose reward fails. A stored reward is
    /// used unchanged. Returns the mean of each reward and of each of its details. Every rank must call this.
    pub fn score(
        &mut self,
        batch: &mut Vec<Episode>,
        tokenizer: &Tokenizer,
        round: &mut ScoringRound,
    ) -> Result<Metrics> {
        let mut unscored = Vec::new();
        for (index, episode) in batch.iter_mut().enumerate() {
            match episode.example.row.reward {
                Some(stored) => episode.score.value = stored,
                None => {
                    episode.score.value = 0.0;
                    unscored.push(index);
                }
            }
        }
        let term_counts: Vec<usize> = batch.iter().map(|episode| self.applicable_terms(episode)).collect();
        let mut failures = task_failures(batch, &term_counts);
        round.warn_about_tool_errors(batch);
        round.check(&failures, batch)?;
        let conversations = Vec::from_iter(batch.iter().filter_map(|episode| episode.conversation.as_deref()));
        let mut metrics = Conversation::mean_metrics(&conversations);

        let mut metric_values = MetricValues::new();
        let mut abstentions = vec![0; batch.len()];
        for term in &mut self.terms {
            let mut indices = unscored.clone();
            indices.retain(|index| !failures.contains_key(index) && term.scorer.applies_to(&batch[*index]));
            let context = ScoringContext {
                world: self.world,
                tokenizer,
                policy_steps: round.policy_steps,
                max_failures: round.remaining_failures(batch.len()) - failures.len(),
            };
            for (index, outcome) in term.scorer.score(batch, indices, &context)? {
                let episode = &mut batch[index];
                let failure = match outcome {
                    Err(message) => Some(message),
                    Ok(output) if output.abstains => {
                        abstentions[index] += 1;
                        (abstentions[index] == term_counts[index]).then(|| ALL_ABSTAINED.into())
                    }
                    Ok(output) => {
                        let added = term.add_to_score(episode, output, term_counts[index] > 1, &mut metric_values);
                        added.err().map(|error| format!("{error:#}"))
                    }
                };
                if let Some(failure) = failure {
                    failures.insert(index, format!("{}: {failure}", episode.example.row.origin));
                }
            }
            round.check(&failures, batch)?;
        }

        // An episode that ran out of turns or tokens before its task could score it counts against the model. It gets
        // the batch's lowest score, or 0 if that is lower.
        let succeeded = (0..batch.len()).filter(|index| !failures.contains_key(index));
        let lowest = succeeded.map(|index| batch[index].score.value).fold(0.0, f64::min);
        for index in unscored {
            if term_counts[index] == 0 && !failures.contains_key(&index) {
                batch[index].score.value = lowest;
            }
        }
        round.apply_failures(batch, &failures);
        for (name, values) in metric_values {
            metrics.set(format!("reward/{name}"), mean(&values));
        }
        Ok(metrics)
    }

    /// Counts the rewards that apply to an episode.
    fn applicable_terms(&self, episode: &Episode) -> usize {
        self.terms.iter().filter(|term| term.scorer.applies_to(episode)).count()
    }
}

/// Finds the multi-turn episodes that failed while they ran, or that ended normally with nothing to score them.
fn task_failures(batch: &[Episode], term_counts: &[usize]) -> Failures {
    let mut failures = Failures::new();
    for (index, episode) in batch.iter().enumerate() {
        let Some(conversation) = &episode.conversation else { continue };
        let failure = match &conversation.failure {
            Some(failure) => failure,
            None if term_counts[index] == 0 && !episode.truncated => NO_TASK_SCORE,
            None => continue,
        };
        failures.insert(index, format!("{}: {failure}", episode.example.row.origin));
    }
    failures
}

impl RewardTerm {
    /// Adds this reward's weighted score to an episode, with its details and notes.
    fn add_to_score(
        &self,
        episode: &mut Episode,
        mut output: RewardOutput,
        has_other_terms: bool,
        metric_values: &mut MetricValues,
    ) -> Result<()> {
        let name = match &self.scorer {
            Scorer::Plugin(reward) => reward.plugin_for_data_source(&episode.example.row).unwrap_or(&self.name),
            _ => &self.name,
        };
        if matches!(self.scorer, Scorer::Task) {
            output.add_to_score(episode.total_turn_score());
            episode.scale_turn_scores(self.weight as f32);
        }
        let score = &mut episode.score;
        score.value += self.weight * output.score;
        // The score must also be finite as a float32, since token rewards are stored that way.
        ensure!(
            (score.value as f32).is_finite(),
            "the reward `{name}` gave {}; a score must be finite, and not NaN",
            output.score
        );
        metric_values.entry(name.into()).or_default().push(output.score);
        for (detail, value) in &output.details {
            metric_values.entry(format!("{name}/{detail}")).or_default().push(*value);
            if score.details.iter().any(|(existing, _)| existing == detail) {
                score.details.add(&format!("{name}_{detail}"), *value);
            } else {
                score.details.add(detail, *value);
            }
        }
        // As in verl, a rule-based score that comes without details also counts as the accuracy.
        let is_rule_based = !matches!(self.scorer, Scorer::Model(_) | Scorer::Judge(_));
        let counts_as_accuracy = is_rule_based && output.details.is_empty() && !has_other_terms;
        score.rule_score = counts_as_accuracy.then_some(output.score);
        if has_other_terms {
            score.details.add(name, output.score);
        }
        score.notes.extend(output.notes.into_iter().map(|(note, text)| (format!("{name}/{note}"), text)));
        if score.answer.is_none() {
            score.answer = output.answer;
        }
        Ok(())
    }
}
