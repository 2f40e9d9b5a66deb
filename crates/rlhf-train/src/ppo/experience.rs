//! The per-token quantities that PPO computes for a batch, such as advantages and old log-probabilities.
//!
//! Every rank holds them for the whole batch, so nothing is stored twice or kept after its last use.

use std::borrow::Cow;

use rlhf_data::{Batch, Episode, PolicyStats, StatsLevel};
use rlhf_model::TokenStats;

use crate::columns::{Column, FlatBatch};
use crate::correction::{Corrected, ImportanceWeights, RolloutCorrection, importance_weights};
use crate::micro_batcher::{Sequences, policy_stats};

pub struct Experience<'a> {
    pub batch: &'a Batch,
    /// The batch's [sequences](Batch::sequences). Every column below has an entry for each of them.
    pub episodes: &'a [Episode],
    pub sequences: Sequences<'a>,
    /// The episodes' loss masks, without the rejected tokens.
    pub masks: Column<bool>,
    /// The episodes' token rewards, minus any KL penalty. They are dropped once the advantages are known.
    pub rewards: Column<f32>,
    /// The token stats under the policy at the start of the step. An entry is empty until it has been computed.
    pub old: Vec<Cow<'a, PolicyStats>>,
    pub ref_log_probs: Vec<Vec<f32>>,
    pub teacher_log_probs: Vec<Vec<f32>>,
    pub values: Column<f32>,
    /// The rollout correction's importance weights, if it has any.
    pub weights: Option<ImportanceWeights>,
    pub advantages: Column<f32>,
    pub returns: Column<f32>,
    /// In bypass mode, the sampler's log-probabilities replace the old policy's in the ratio.
    bypass: bool,
}

impl<'a> Experience<'a> {
    pub fn new(batch: &'a Batch, episodes: &'a [Episode], bypass: bool) -> Self {
        let masks = Column::masks(episodes);
        let mut rewards = Vec::with_capacity(masks.all.len());
        for episode in episodes {
            rewards.extend(episode.score.rewards.iter());
        }
        Self {
            batch,
            episodes,
            sequences: Sequences::new(episodes).with_routes(&batch.routes),
            rewards: masks.with_values(rewards),
            old: vec![Cow::default(); episodes.len()],
            ref_log_probs: vec![Vec::new(); episodes.len()],
            teacher_log_probs: vec![Vec::new(); episodes.len()],
            values: masks.with_values(Vec::new()),
            weights: None,
            advantages: masks.with_values(Vec::new()),
            returns: masks.with_values(Vec::new()),
            masks,
            bypass,
        }
    }

    /// Whether a sequence's old token stats have not been computed yet.
    pub fn lacks_old(&self, index: usize) -> bool {
        self.old[index].log_probs.is_empty()
    }

    /// The log-probabilities in the denominator of a sequence's policy ratio.
    pub fn old_log_probs(&self, index: usize) -> &[f32] {
        match &self.episodes[index].sampling {
            Some(sampled) if self.bypass => sampled.log_probs(),
            _ => &self.old[index].log_probs,
        }
    }

    /// Applies a rollout correction to the whole batch. Every sequence's old log-probabilities must be known.
    pub fn corrected(&self, correction: &RolloutCorrection) -> Corrected {
        let old_log_probs = self.old.iter().map(|stats| &stats.log_probs[..]);
        correction.apply_to_episodes(&Vec::from_iter(self.episodes.iter().zip(old_log_probs)))
    }

    /// A sequence's importance weights, `[tokens]`.
    pub fn importance(&self, index: usize) -> Vec<f32> {
        importance_weights(self.weights, &self.episodes[index], &self.old[index].log_probs)
    }

    /// Selects from a sequence's per-token `values` those at the tokens that are trained on.
    pub fn unmasked<'b>(&'b self, index: usize, values: &'b [f32]) -> impl Iterator<Item = f64> + Clone {
        values.iter().zip(&self.masks[index]).filter(|(_, is_trained)| **is_trained).map(|(&value, _)| value.into())
    }

    /// Replaces the loss masks with `kept`. Advantage estimators skip masked tokens, so the rewards after an episode's
    /// last kept token, which include its score, are moved onto that token.
    pub fn reject(&mut self, kept: Vec<Vec<bool>>) {
        for (index, kept) in kept.iter().enumerate() {
            self.masks[index].copy_from_slice(kept);
        }
        // This works on whole episodes, because an episode's last sequence may have been rejected completely.
        for span in self.batch.sequence_ranges() {
            let tokens = self.masks.offsets()[span.start]..self.masks.offsets()[span.end];
            move_rewards_to_last_kept(&mut self.rewards.all[tokens.clone()], &self.masks.all[tokens]);
        }
    }

    /// Uses an update's token `stats` as the old ones for the sequences that have none, and returns their indices. A
    /// sequence only reaches its update without old stats while the weights are still unchanged.
    pub fn adopt_as_old(&mut self, flat: &FlatBatch, stats: &[TokenStats]) -> Vec<usize> {
        let mut adopted = Vec::new();
        for (&index, stats) in flat.members.iter().zip(flat.split(stats)) {
            if self.lacks_old(index) {
                self.old[index] = Cow::Owned(policy_stats(stats, StatsLevel::Entropy));
                adopted.push(index);
            }
        }
        adopted
    }
}

fn move_rewards_to_last_kept(rewards: &mut [f32], kept: &[bool]) {
    if let Some(last) = kept.iter().rposition(|&is_kept| is_kept) {
        let later: f32 = rewards[last + 1..].iter_mut().map(std::mem::take).sum();
        rewards[last] += later;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rlhf_data::{SamplingRecord, Score, TokenRewards};

    use super::*;

    /// An episode with one token for each of these rewards.
    fn episode(rewards: &[f32]) -> Episode {
        Episode {
            example: Arc::default(),
            group: (0, 0),
            tokens: vec![1; rewards.len()],
            mask: vec![true; rewards.len()],
            text: String::new(),
            truncated: false,
            sampling: None,
            score: Score { rewards: TokenRewards::new(rewards), ..Score::default() },
            conversation: None,
            earlier_sequences: Vec::new(),
            turns: Vec::new(),
        }
    }

    fn batch(episodes: Vec<Episode>) -> Batch {
        Batch { episodes, ..Batch::default() }
    }

    fn stats(log_probs: &[f32]) -> Cow<'static, PolicyStats> {
        Cow::Owned(PolicyStats { log_probs: log_probs.into(), ..PolicyStats::default() })
    }

    #[test]
    fn rejection_moves_later_rewards_to_the_last_kept_token() {
        let batch = batch(vec![episode(&[0.25, 0.5, 0.0, 2.0]), episode(&[0.0, 3.0])]);
        let mut experience = Experience::new(&batch, &batch.episodes, false);
        experience.reject(vec![vec![true, true, false, false], vec![true, true]]);
        assert_eq!(experience.masks[0], [true, true, false, false]);
        assert_eq!(experience.rewards[0], [0.25, 2.5, 0.0, 0.0]);
        assert_eq!(experience.rewards[1], [0.0, 3.0]);
    }

    #[test]
    fn the_score_of_a_rejected_last_sequence_moves_to_an_earlier_sequence() {
        let batch = batch(vec![Episode { earlier_sequences: vec![episode(&[0.0, 0.0])], ..episode(&[0.0, 1.0]) }]);
        let sequences = batch.sequences();
        let mut experience = Experience::new(&batch, &sequences, false);
        experience.reject(vec![vec![true, true], vec![false, false]]);
        assert_eq!(experience.rewards.all, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn the_score_of_a_wholly_rejected_episode_does_not_reach_its_neighbour() {
        let batch = batch(vec![episode(&[0.0, 1.0]), episode(&[0.0, 5.0])]);
        let mut experience = Experience::new(&batch, &batch.episodes, false);
        experience.reject(vec![vec![true, true], vec![false, false]]);
        assert_eq!(experience.rewards[0], [0.0, 1.0]);
    }

    #[test]
    fn only_bypass_mode_takes_the_ratio_against_the_sampler() {
        let sampling = Some(SamplingRecord::new(vec![-1.0], PolicyStats::default()));
        let batch = batch(vec![Episode { sampling, ..episode(&[0.0]) }]);
        for (bypass, expected) in [(false, -2.0), (true, -1.0)] {
            let mut experience = Experience::new(&batch, &batch.episodes, bypass);
            experience.old[0] = stats(&[-2.0]);
            assert_eq!(experience.old_log_probs(0), [expected]);
        }
    }

    #[test]
    fn importance_weights_are_ones_without_a_correction() {
        let batch = batch(vec![episode(&[0.0, 1.0])]);
        assert_eq!(Experience::new(&batch, &batch.episodes, false).importance(0), [1.0, 1.0]);
    }

    #[test]
    fn an_update_supplies_only_the_old_stats_that_are_missing() {
        let batch = batch(vec![episode(&[0.0]), episode(&[0.0])]);
        let mut experience = Experience::new(&batch, &batch.episodes, false);
        experience.old[0] = stats(&[-2.0]);
        let flat = FlatBatch::new(&experience.masks, &[0, 1]);
        let current = TokenStats { log_prob: -3.0, ..TokenStats::default() };
        assert_eq!(experience.adopt_as_old(&flat, &[current; 2]), [1]);
        assert_eq!(experience.old_log_probs(0), [-2.0]);
        assert_eq!(experience.old_log_probs(1), [-3.0]);
    }
}
