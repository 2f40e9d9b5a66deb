//! The gradients of one mini-batch, for the critic and for the actor, added up over its passes.

use anyhow::Result;
use rand::Rng;
use rlhf_core::{LossBatch, Needs};
use rlhf_model::{Gradients, Model, Pack, StreamKey, TokenStats, stream};
use rlhf_settings::Settings;
use rlhf_track::console::Bar;

use crate::algorithm::Algorithm;
use crate::correction::{Corrected, Correction};
use crate::guard::divergence;
use crate::learner::{Learner, Tally};
use crate::loss::{Aggregator, value_loss, weigh};
use crate::trajectory::{Flat, Trajectory};

pub fn critic_gradients(
    critic: &Learner,
    batch: &[Trajectory],
    mini_batch: &[usize],
    range: f32,
    bar: &Bar,
) -> Result<(Gradients, Tally)> {
    let aggregator = critic.aggregator(&Flat::of(batch, mini_batch));
    critic.add_up(&critic.splitter.passes(batch, mini_batch)?, bar, |members, sums, tally| {
        let flat = Flat::of(batch, members);
        let pass = critic.model.value_pass(&critic.splitter.pack(&flat)?)?;

        let weights = aggregator.weights(&flat.offsets, &flat.mask);
        let tokens = value_loss(&pass.values, &flat.column(|t| &t.values), &flat.column(|t| &t.returns), range);
        let loss = weigh(&weights, &tokens.losses).sum();
        tally.metrics.add("critic/vf_loss", loss);
        tally.loss += loss;
        tally.metrics.add("critic/vf_clipfrac", aggregator.token_mean(tokens.clipped, &flat.mask));
        tally.metrics.add("critic/vpred_mean", aggregator.token_mean(pass.values.iter().copied(), &flat.mask));

        pass.backward(&weigh(&weights, &tokens.slopes).map(|slope| slope as f32).collect::<Vec<_>>(), sums)
    })
}

/// `policy loss - entropy_coeff × entropy + kl_coefficient × KL`
pub struct ActorObjective<'a> {
    pub algorithm: &'a mut Algorithm,
    pub settings: &'a Settings,
    /// In bypass mode, what weighs and rejects the policy loss's tokens, by their current log-probabilities.
    pub bypass: Option<&'a Correction>,
    /// Whether that has left any token in any mini-batch.
    pub has_kept_any: bool,
    pub kl_coefficient: f64,
    /// Seeds the keys that the policy loss gets for each sequence.
    pub key: StreamKey,
}

impl ActorObjective<'_> {
    pub fn gradients(
        &mut self,
        actor: &Learner,
        batch: &mut [Trajectory],
        mini_batch: &[usize],
        bar: &Bar,
    ) -> Result<(Gradients, Tally)> {
        let temperature = self.settings.rollout.temperature as f32;
        let aggregator = actor.aggregator(&Flat::of(batch, mini_batch));
        // Each optimizer step gets keys of its own.
        self.key[3] += 1;
        let divisor = self.prepare(actor, batch, mini_batch, aggregator)?;

        let (mut adopted, mut current) = (Vec::new(), Vec::new());
        let (sums, mut tally) =
            actor.add_up(&actor.splitter.passes(batch, mini_batch)?, bar, |members, sums, tally| {
                let pass = actor.model.policy_pass(&actor.splitter.pack(&Flat::of(batch, members))?, temperature)?;
                adopted.extend(adopt_as_old(batch, members, &pass.stats));
                let mut inputs = self.inputs(batch, members, &pass.stats, aggregator);
                if let Some(correction) = self.bypass {
                    inputs.correct(correction, divisor);
                    current.extend(members.iter().copied().zip(inputs.flat.split(&inputs.log_probs)));
                }

                let drift = divergence(&inputs.log_probs, &inputs.flat.old(|stats| stats.log_prob));
                tally.policy_kl += aggregator.token_mean(drift, &inputs.flat.mask);

                let policy = self.algorithm.policy_loss.loss(&inputs.as_batch())?;
                policy.metrics.iter().for_each(|(name, share)| tally.metrics.add(name, share));
                tally.metrics.add("actor/pg_loss", policy.loss);
                let (mut loss, mut d_log_probs) = (policy.loss, policy.gradient);

                let entropy_coeff = self.settings.actor.entropy_coeff;
                let entropy: f64 =
                    weigh(&inputs.weights, &pass.stats.iter().map(|stats| stats.entropy).collect::<Vec<_>>()).sum();
                let d_entropy: Vec<f32> = inputs.weights.iter().map(|weight| -entropy_coeff as f32 * weight).collect();
                tally.metrics.add("actor/entropy_loss", entropy);
                loss -= entropy_coeff * entropy;

                if let Some(term) = &mut self.algorithm.kl_in_loss {
                    let tokens =
                        term.estimator.divergence(&inputs.log_probs, &inputs.flat.column(|t| &t.ref_log_probs))?;
                    let kl: f64 = weigh(&inputs.weights, &tokens.values).sum();
                    for (d_log_prob, slope) in d_log_probs.iter_mut().zip(weigh(&inputs.weights, &tokens.derivatives)) {
                        *d_log_prob += (self.kl_coefficient * slope) as f32;
                    }
                    tally.metrics.add("actor/kl_loss", kl);
                    tally.reference_kl += aggregator.token_mean(tokens.values, &inputs.flat.mask);
                    loss += self.kl_coefficient * kl;
                }

                tally.loss += loss;
                pass.backward(&d_log_probs, &d_entropy, sums)
            })?;
        actor.splitter.cluster.pool(adopted)?.into_iter().for_each(|(index, stats)| batch[index].old = stats);
        if let Some(correction) = self.bypass {
            let mut current = actor.splitter.cluster.pool(current)?;
            current.sort_by_key(|(index, _)| *index);
            let current: Vec<_> = current.into_iter().map(|(index, log_probs)| (&batch[index], log_probs)).collect();
            let corrected = correction.apply_to(&current);
            self.has_kept_any |= corrected.masks.iter().any(|kept| kept.contains(&true));
            tally.metrics.extend(corrected.metrics);
        }
        Ok((sums, tally))
    }

    /// Looks at the whole mini-batch under the current weights, if the policy loss or bypass mode needs that. Gives
    /// what the latter's importance weights are to be divided by.
    fn prepare(
        &mut self,
        actor: &Learner,
        batch: &mut [Trajectory],
        mini_batch: &[usize],
        aggregator: Aggregator,
    ) -> Result<Option<f64>> {
        let is_wanted = self.algorithm.policy_loss.descriptor().needs(Needs::MINI_BATCH);
        if !is_wanted && !self.bypass.is_some_and(Correction::normalizes) {
            return Ok(None);
        }
        let score = |model: &Model, pack: &Pack| model.token_stats(pack, self.settings.rollout.temperature as f32);
        let mut scored = actor.splitter.evaluate(&actor.model, (batch, mini_batch), "ranking tokens", score)?;
        // The order of the passes depends on their size, and the plugin's view must not.
        scored.sort_by_key(|(index, _)| *index);
        let (members, stats): (Vec<usize>, Vec<Vec<TokenStats>>) = scored.into_iter().unzip();
        adopt_as_old(batch, &members, &stats.concat());
        let mut inputs = self.inputs(batch, &members, &stats.concat(), aggregator);
        let divisor = self.bypass.map(|correction| inputs.correct(correction, None));
        if is_wanted {
            self.algorithm.policy_loss.prepare(&inputs.as_batch())?;
        }
        Ok(divisor)
    }

    fn inputs<'a>(
        &self,
        batch: &'a [Trajectory],
        members: &[usize],
        stats: &[TokenStats],
        aggregator: Aggregator,
    ) -> LossInputs<'a> {
        let flat = Flat::of(batch, members);
        let [seed, purpose, _, update] = self.key;
        LossInputs {
            log_probs: stats.iter().map(|stats| stats.log_prob).collect(),
            old_log_probs: flat.old_log_probs(),
            advantages: flat.column(|t| &t.advantages),
            importance: flat.members().flat_map(importance).collect(),
            weights: aggregator.weights(&flat.offsets, &flat.mask),
            keys: members.iter().map(|&index| stream([seed, purpose, index as u64, update]).random()).collect(),
            kept: None,
            aggregator,
            flat,
        }
    }
}

/// A trajectory reaches its update with no old statistics only while the weights are still the old ones. Gives those
/// that were taken, for the other ranks.
fn adopt_as_old(batch: &mut [Trajectory], members: &[usize], stats: &[TokenStats]) -> Vec<(usize, Vec<TokenStats>)> {
    let each = members.iter().copied().zip(Flat::of(batch, members).split(stats));
    let adopted: Vec<_> = each.filter(|(index, _)| batch[*index].old.is_empty()).collect();
    adopted.iter().for_each(|(index, stats)| batch[*index].old.clone_from(stats));
    adopted
}

fn importance(trajectory: &Trajectory) -> Vec<f32> {
    if trajectory.importance.is_empty() { vec![1.0; trajectory.length()] } else { trajectory.importance.clone() }
}

/// Owns what a [`LossBatch`] borrows.
struct LossInputs<'a> {
    flat: Flat<'a>,
    log_probs: Vec<f32>,
    old_log_probs: Vec<f32>,
    advantages: Vec<f32>,
    importance: Vec<f32>,
    weights: Vec<f32>,
    /// The policy loss's own mask and weights, where bypass mode has made them.
    kept: Option<(Vec<bool>, Vec<f32>)>,
    keys: Vec<u64>,
    aggregator: Aggregator,
}

impl LossInputs<'_> {
    /// As in verl, rejected tokens still count in the mini-batch's totals, its entropy and its KL. The importance
    /// weights are divided by `divisor`, or else by what these responses give, which is returned.
    fn correct(&mut self, correction: &Correction, divisor: Option<f64>) -> f64 {
        let current: Vec<_> = self.flat.members().zip(self.flat.split(&self.log_probs)).collect();
        let Corrected { weights, masks, divisor: own, .. } = correction.apply_to(&current);
        if let Some(weights) = weights {
            let scale = (own / divisor.unwrap_or(own)) as f32;
            self.importance = weights.into_iter().flatten().map(|weight| scale * weight).collect();
        }
        let mask = masks.concat();
        let weights = self.aggregator.weights(&self.flat.offsets, &mask);
        self.kept = Some((mask, weights));
        own
    }

    fn as_batch(&self) -> LossBatch<'_> {
        let mut batch = LossBatch::default();
        (batch.offsets, batch.mask, batch.keys) = (&self.flat.offsets, &self.flat.mask, &self.keys);
        (batch.log_probs, batch.old_log_probs) = (&self.log_probs, &self.old_log_probs);
        (batch.advantages, batch.importance, batch.weights) = (&self.advantages, &self.importance, &self.weights);
        (batch.total_tokens, batch.total_sequences) = (self.aggregator.tokens, self.aggregator.sequences);
        if let Some((mask, weights)) = &self.kept {
            (batch.mask, batch.weights) = (mask, weights);
        }
        batch
    }
}
