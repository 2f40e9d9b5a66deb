//! What the policy loss is given for some episodes of a mini-batch.

use rand::Rng;
use rlhf_core::LossBatch;
use rlhf_data::{Episode, PolicyStats};
use rlhf_model::{StreamKey, stream};

use super::experience::Experience;
use crate::columns::Flat;
use crate::correction::{Corrected, Correction, LogProbs};
use crate::loss::Aggregator;

/// Owns what a [`LossBatch`] borrows.
pub struct LossInputs {
    pub flat: Flat,
    pub log_probs: Vec<f32>,
    old_log_probs: Vec<f32>,
    advantages: Vec<f32>,
    importance: Vec<f32>,
    pub weights: Vec<f32>,
    /// The policy loss's own mask and weights, where bypass mode has made them.
    kept: Option<(Vec<bool>, Vec<f32>)>,
    keys: Vec<u64>,
    pub ref_log_probs: Vec<f32>,
    pub entropy: Vec<f32>,
    tokens: Vec<u32>,
    aggregator: Aggregator,
}

impl LossInputs {
    /// `stats` are the tokens' under the current weights. `key` seeds the loss's keys for each episode.
    pub fn new(
        experience: &Experience,
        flat: Flat,
        stats: PolicyStats,
        aggregator: Aggregator,
        key: StreamKey,
    ) -> Self {
        let [seed, purpose, _, update] = key;
        Self {
            log_probs: stats.log_probs,
            old_log_probs: flat.gather(|at| experience.old_log_probs(at)),
            advantages: flat.gather(|at| &experience.advantages[at]),
            importance: flat.members.iter().flat_map(|&at| experience.importance(at)).collect(),
            weights: aggregator.weights(&flat.offsets, &flat.mask),
            keys: flat.members.iter().map(|&at| stream([seed, purpose, at as u64, update]).random()).collect(),
            ref_log_probs: flat.gather(|at| &experience.ref_log_probs[at]),
            entropy: stats.entropy,
            tokens: flat.members.iter().flat_map(|&at| &experience.episodes[at].tokens).copied().collect(),
            kept: None,
            aggregator,
            flat,
        }
    }

    /// As in verl, rejected tokens still count in the mini-batch's totals, its entropy and its KL. The importance
    /// weights are divided by `divisor`, or else by what these responses give, which is returned.
    pub fn correct(&mut self, episodes: &[Episode], correction: &Correction, divisor: Option<f64>) -> f64 {
        let current: Vec<_> =
            self.flat.members.iter().map(|&at| &episodes[at]).zip(self.flat.split(&self.log_probs)).collect();
        let Corrected { weights, masks, .. } = correction.apply_to(&current);
        let own = weights.map_or(1.0, |weights| weights.divisor);
        if let Some(weights) = weights {
            let scale = (own / divisor.unwrap_or(own)) as f32;
            let of = |&(episode, now): &(&Episode, &[f32])| {
                LogProbs::of(episode, now).map_or_else(|| vec![1.0; now.len()], |it| weights.of(&it))
            };
            self.importance = current.iter().flat_map(of).map(|weight| scale * weight).collect();
        }
        let mask = masks.concat();
        let weights = self.aggregator.weights(&self.flat.offsets, &mask);
        self.kept = Some((mask, weights));
        own
    }

    pub fn as_batch(&self) -> LossBatch<'_> {
        let mut batch = LossBatch::default();
        (batch.offsets, batch.mask, batch.keys) = (&self.flat.offsets, &self.flat.mask, &self.keys);
        (batch.log_probs, batch.old_log_probs) = (&self.log_probs, &self.old_log_probs);
        (batch.advantages, batch.importance, batch.weights) = (&self.advantages, &self.importance, &self.weights);
        (batch.ref_log_probs, batch.entropy, batch.tokens) = (&self.ref_log_probs, &self.entropy, &self.tokens);
        (batch.total_tokens, batch.total_sequences) = (self.aggregator.tokens, self.aggregator.sequences);
        if let Some((mask, weights)) = &self.kept {
            (batch.mask, batch.weights) = (mask, weights);
        }
        batch
    }
}
