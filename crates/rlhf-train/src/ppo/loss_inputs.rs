//! The inputs of the policy loss for some episodes of a mini-batch.

use rand::Rng;
use rlhf_core::LossBatch;
use rlhf_data::{Episode, PolicyStats};
use rlhf_model::{StreamKey, stream};

use super::experience::Experience;
use crate::columns::FlatBatch;
use crate::correction::{Corrected, RolloutCorrection, importance_weights};
use crate::loss::Aggregator;

/// Owns the arrays that a [`LossBatch`] borrows. They are `[tokens]`, except for `keys`, which has one entry for each
/// episode.
pub struct LossInputs {
    pub flat: FlatBatch,
    pub log_probs: Vec<f32>,
    old_log_probs: Vec<f32>,
    advantages: Vec<f32>,
    importance: Vec<f32>,
    /// Each token's weight in the aggregated loss.
    pub weights: Vec<f32>,
    /// In bypass mode, what remains of `flat.mask` and `weights` after rejection. Only the policy loss uses it.
    after_rejection: Option<AfterRejection>,
    keys: Vec<u64>,
    pub ref_log_probs: Vec<f32>,
    pub entropy: Vec<f32>,
    tokens: Vec<u32>,
    aggregator: Aggregator,
}

struct AfterRejection {
    mask: Vec<bool>,
    weights: Vec<f32>,
}

impl LossInputs {
    /// `stats` are the token stats under the current weights. The loss gets a random key for each episode, which is
    /// derived from `key`.
    pub fn new(
        experience: &Experience,
        flat: FlatBatch,
        stats: PolicyStats,
        aggregator: Aggregator,
        key: StreamKey,
    ) -> Self {
        let [seed, purpose, _, update] = key;
        Self {
            log_probs: stats.log_probs,
            old_log_probs: flat.gather(|index| experience.old_log_probs(index)),
            advantages: flat.gather(|index| &experience.advantages[index]),
            importance: flat.members.iter().flat_map(|&index| experience.importance(index)).collect(),
            weights: aggregator.weights(&flat.offsets, &flat.mask),
            keys: flat.members.iter().map(|&index| stream([seed, purpose, index as u64, update]).random()).collect(),
            ref_log_probs: flat.gather(|index| &experience.ref_log_probs[index]),
            entropy: stats.entropy,
            tokens: flat.members.iter().flat_map(|&index| &experience.episodes[index].tokens).copied().collect(),
            after_rejection: None,
            aggregator,
            flat,
        }
    }

    /// Applies a rollout correction in bypass mode, where it compares the sampler with the current policy. As in verl,
    /// rejected tokens still count in the mini-batch's totals, its entropy and its KL.
    ///
    /// Normalized importance weights are divided by `divisor` if it is given, and otherwise by the divisor of these
    /// episodes alone. The latter is returned.
    pub fn correct(&mut self, episodes: &[Episode], correction: &RolloutCorrection, divisor: Option<f64>) -> f64 {
        let current: Vec<_> =
            self.flat.members.iter().map(|&index| &episodes[index]).zip(self.flat.split(&self.log_probs)).collect();
        let Corrected { weights, masks, .. } = correction.apply_to_episodes(&current);
        let local_divisor = weights.map_or(1.0, |weights| weights.divisor);
        if weights.is_some() {
            let scale = (local_divisor / divisor.unwrap_or(local_divisor)) as f32;
            let importance =
                current.iter().flat_map(|&(episode, log_probs)| importance_weights(weights, episode, log_probs));
            self.importance = importance.map(|weight| scale * weight).collect();
        }
        let mask = masks.concat();
        let weights = self.aggregator.weights(&self.flat.offsets, &mask);
        self.after_rejection = Some(AfterRejection { mask, weights });
        local_divisor
    }

    pub fn as_batch(&self) -> LossBatch<'_> {
        let mut batch = LossBatch::default();
        batch.offsets = &self.flat.offsets;
        batch.mask = &self.flat.mask;
        batch.keys = &self.keys;
        batch.log_probs = &self.log_probs;
        batch.old_log_probs = &self.old_log_probs;
        batch.advantages = &self.advantages;
        batch.importance = &self.importance;
        batch.weights = &self.weights;
        batch.ref_log_probs = &self.ref_log_probs;
        batch.entropy = &self.entropy;
        batch.tokens = &self.tokens;
        batch.total_tokens = self.aggregator.tokens;
        batch.total_sequences = self.aggregator.sequences;
        if let Some(AfterRejection { mask, weights }) = &self.after_rejection {
            batch.mask = mask;
            batch.weights = weights;
        }
        batch
    }
}
