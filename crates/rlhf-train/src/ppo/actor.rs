//! The actor's update, and the health check that follows it.

use std::borrow::Cow;

use anyhow::Result;
use rlhf_core::Needs;
use rlhf_data::{PolicyStats, RandomStream, StatsLevel};
use rlhf_model::StreamKey;
use rlhf_settings::Settings;
use rlhf_track::StepContext;
use rlhf_track::console::Bar;
use rlhf_track::statistics::mean;

use super::Ppo;
use super::algorithm::PpoAlgorithm;
use super::experience::Experience;
use super::loss_inputs::LossInputs;
use crate::columns::FlatBatch;
use crate::correction::{RolloutCorrection, warn_of_rejection};
use crate::learner::{Accumulated, Learner, LossTotals, UpdateLimits, UpdateReport};
use crate::loss::{Aggregator, weighted};
use crate::micro_batcher::policy_stats;
use crate::objective::{PolicyProbe, k3_divergence};

/// The health check after an update scores at most this many responses.
const MAX_HEALTH_CHECK_RESPONSES: usize = 64;
/// Sequences with no gradient skip the model's passes (see `can_skip`). Their metrics are computed this many at a time.
const SKIPPED_CHUNK: usize = 64;

impl Ppo<'_> {
    /// Updates the actor, and also returns the coefficient of the KL term in its loss.
    pub(super) fn update_actor(
        &mut self,
        experience: &mut Experience,
        mini_batches: &[Vec<usize>],
        limits: UpdateLimits,
        step: &mut StepContext,
    ) -> Result<(UpdateReport, f64)> {
        if mini_batches.is_empty() {
            return Ok(Default::default());
        }
        let Self { algorithm, settings, correction, actor, total_steps, .. } = self;
        let mut kl_coefficient = match &mut algorithm.kl_in_loss {
            Some(term) => term.control.coefficient(step.number, *total_steps)?,
            None => 0.0,
        };
        if let Some(floors) = limits.kl_floors {
            kl_coefficient = kl_coefficient.max(floors.in_loss);
        }
        let key = RandomStream::Plugins.key(settings.seed, step.number, 0, 0);
        let bypass_correction =
            correction.as_ref().filter(|correction| settings.algorithm.bypass && correction.changes_loss());
        let mut loss =
            ActorLoss { algorithm, settings, bypass_correction, kl_coefficient, key, has_accepted_token: false };
        let bar = Bar::new("actor update", mini_batches.iter().map(Vec::len).sum());
        let report = actor.update(mini_batches, limits, &mut step.metrics, |actor, mini_batch| {
            loss.gradients(actor, experience, mini_batch, &bar)
        })?;

        if bypass_correction.is_some() && !loss.has_accepted_token {
            warn_of_rejection("the policy loss no token", step.events);
        }
        if let Some(term) = &mut algorithm.kl_in_loss {
            term.observe(mean(&report.reference_kls), experience.episodes.len())?;
            step.metrics.set("actor/kl_coef", kl_coefficient);
        }
        Ok((report, kl_coefficient))
    }

    /// Scores some responses with the updated actor, so that damage is found before the weights are sampled or saved.
    pub(super) fn check_health(&self, experience: &Experience) -> Result<Option<PolicyProbe>> {
        let Learner { model, batcher, .. } = &self.actor;
        let count = experience.episodes.len();
        let probed: Vec<usize> = (0..count).step_by(count.div_ceil(MAX_HEALTH_CHECK_RESPONSES)).collect();
        let temperature = self.settings.rollout.temperature;
        let updated = batcher.token_stats(
            model,
            &experience.sequences,
            &probed,
            temperature,
            StatsLevel::Entropy,
            "checking health",
        )?;

        let mut kl = Vec::new();
        let mut entropy_before = Vec::new();
        let mut entropy_after = Vec::new();
        for (index, stats) in updated {
            kl.extend(experience.unmasked(index, &k3_divergence(&stats.log_probs, &experience.ref_log_probs[index])));
            entropy_before.extend(experience.unmasked(index, &experience.old[index].entropy));
            entropy_after.extend(experience.unmasked(index, &stats.entropy));
        }
        if kl.is_empty() {
            return Ok(None);
        }
        Ok(Some(PolicyProbe {
            reference_kl: mean(&kl),
            entropy: mean(&entropy_after),
            entropy_before: mean(&entropy_before),
        }))
    }
}

/// The actor's loss: `policy loss - entropy_coeff × entropy + kl_coefficient × KL`, plus any distillation term.
struct ActorLoss<'a> {
    algorithm: &'a mut PpoAlgorithm,
    settings: &'a Settings,
    /// In bypass mode, the correction that weights and rejects the policy loss's tokens. It compares the sampler's
    /// log-probabilities with the current ones.
    bypass_correction: Option<&'a RolloutCorrection>,
    /// Whether that correction has kept any token in any mini-batch.
    has_accepted_token: bool,
    kl_coefficient: f64,
    /// The stream from which the policy loss gets a random key for each sequence.
    key: StreamKey,
}

/// The derivatives of the loss with respect to each token's stats, each `[tokens]`.
struct TokenDerivatives {
    d_log_probs: Vec<f32>,
    d_entropy: Vec<f32>,
}

impl ActorLoss<'_> {
    /// Runs the forward and backward passes of one mini-batch.
    fn gradients(
        &mut self,
        actor: &Learner,
        experience: &mut Experience,
        mini_batch: &[usize],
        bar: &Bar,
    ) -> Result<Accumulated> {
        let temperature = self.settings.rollout.temperature as f32;
        let aggregator = actor.aggregator(&FlatBatch::new(&experience.masks, mini_batch));
        // Changing the key's last word gives each optimizer step its own random stream.
        self.key[3] += 1;
        let importance_divisor = self.prescore_mini_batch(actor, experience, mini_batch, aggregator)?;

        let (skipped, computed): (Vec<usize>, Vec<usize>) =
            mini_batch.iter().partition(|&&index| self.can_skip(experience, index));
        let micro_batches = actor.batcher.micro_batches(&experience.sequences, &computed)?;
        // These sequences take their old log-probabilities from this forward pass, since no weight has changed yet.
        let mut adopted = Vec::new();
        let mut current_log_probs = Vec::new();
        let mut result = actor.accumulate(&micro_batches, bar, |indices, gradients, totals| {
            let pack = actor.batcher.pack_for_policy(&experience.sequences, indices)?;
            let pass = actor.model.policy_pass(&pack, temperature)?;
            let flat = FlatBatch::new(&experience.masks, indices);
            let stats = policy_stats(&pass.stats, StatsLevel::Entropy);
            adopted.extend(experience.adopt_as_old(&flat, &pass.stats));
            let mut inputs = LossInputs::new(experience, flat, stats, aggregator, self.key);
            if let Some(correction) = self.bypass_correction {
                inputs.correct(experience.episodes, correction, importance_divisor);
                for (&index, log_probs) in indices.iter().zip(inputs.flat.split(&inputs.log_probs)) {
                    current_log_probs.push((index, log_probs.to_vec()));
                }
            }
            let derivatives = self.evaluate(&inputs, experience, aggregator, totals)?;
            pass.backward(&derivatives.d_log_probs, &derivatives.d_entropy, gradients)
        })?;

        all_gather_old_stats(actor, experience, adopted)?;
        let totals = &mut result.totals;
        self.add_skipped(actor, experience, &skipped, aggregator, totals)?;
        bar.advance(skipped.len());
        totals.metrics.set("perf/skipped_ratio", skipped.len() as f64 / mini_batch.len() as f64);
        if let Some(correction) = self.bypass_correction {
            // The correction's metrics cover the whole mini-batch.
            let mut current = actor.batcher.cluster.all_gather(current_log_probs)?;
            current.sort_by_key(|(index, _)| *index);
            let current = current.iter().map(|(index, log_probs)| (&experience.episodes[*index], &log_probs[..]));
            let corrected = correction.apply_to_episodes(&Vec::from_iter(current));
            self.has_accepted_token |= corrected.masks.iter().any(|kept| kept.contains(&true));
            totals.metrics.extend(corrected.metrics);
        }
        Ok(result)
    }

    /// Adds these tokens' share of the loss and the metrics to `totals`, and returns the loss's derivatives.
    fn evaluate(
        &mut self,
        inputs: &LossInputs,
        experience: &Experience,
        aggregator: Aggregator,
        totals: &mut LossTotals,
    ) -> Result<TokenDerivatives> {
        let old_log_probs = inputs.flat.gather(|index| &experience.old[index].log_probs);
        totals.policy_kl += aggregator.token_mean(k3_divergence(&inputs.log_probs, &old_log_probs), &inputs.flat.mask);

        let policy = self.algorithm.policy_loss.loss(&inputs.as_batch())?;
        for (name, value) in policy.metrics.iter() {
            totals.metrics.add(name, value);
        }
        totals.metrics.add("actor/pg_loss", policy.loss);
        let mut loss = policy.loss;
        let mut d_log_probs = policy.gradient;

        let entropy_coeff = self.settings.actor.entropy_coeff;
        let entropy: f64 = weighted(&inputs.weights, &inputs.entropy).sum();
        let mut d_entropy: Vec<f32> = inputs.weights.iter().map(|weight| -entropy_coeff as f32 * weight).collect();
        totals.metrics.add("actor/entropy_loss", entropy);
        loss -= entropy_coeff * entropy;

        if let Some(term) = &mut self.algorithm.kl_in_loss {
            let tokens = term.estimator.divergence(&inputs.log_probs, &inputs.ref_log_probs)?;
            let kl: f64 = weighted(&inputs.weights, &tokens.values).sum();
            for (d_log_prob, d_kl) in d_log_probs.iter_mut().zip(weighted(&inputs.weights, &tokens.derivatives)) {
                *d_log_prob += (self.kl_coefficient * d_kl) as f32;
            }
            totals.metrics.add("actor/kl_loss", kl);
            totals.reference_kl += aggregator.token_mean(tokens.values, &inputs.flat.mask);
            loss += self.kl_coefficient * kl;
        }

        if let Some(term) = &mut self.algorithm.distillation {
            let teacher_log_probs = inputs.flat.gather(|index| &experience.teacher_log_probs[index]);
            let (value, derivatives) = term.loss(inputs, &teacher_log_probs, aggregator, &mut totals.metrics)?;
            let mut weight = self.settings.teacher.coef;
            if !self.settings.teacher.use_task_rewards {
                // The distillation term is then the whole loss.
                weight = 1.0;
                loss = 0.0;
                d_log_probs.fill(0.0);
                d_entropy.fill(0.0);
            }
            for (d_log_prob, derivative) in d_log_probs.iter_mut().zip(derivatives) {
                *d_log_prob += weight as f32 * derivative;
            }
            loss += weight * value;
        }

        totals.loss += loss;
        Ok(TokenDerivatives { d_log_probs, d_entropy })
    }

    /// Whether a sequence contributes nothing to the gradient, so that its forward and backward passes can be skipped.
    fn can_skip(&self, experience: &Experience, index: usize) -> bool {
        let PpoAlgorithm { policy_loss, kl_in_loss, distillation, .. } = &*self.algorithm;
        let Settings { actor, guard, .. } = self.settings;
        let is_regularized = actor.entropy_coeff != 0.0 || actor.learning.router_loss_coef != 0.0;
        let has_other_terms = kl_in_loss.is_some() || distillation.is_some() || is_regularized;
        // Bypass mode and the target KL depend on the current log-probabilities of every sequence.
        let needs_every_sequence = self.bypass_correction.is_some() || guard.target_kl.is_some();
        policy_loss.descriptor().needs(Needs::ONLY_ADVANTAGED)
            && !has_other_terms
            && !needs_every_sequence
            && experience.unmasked(index, &experience.advantages[index]).all(|advantage| advantage == 0.0)
    }

    /// Adds the skipped sequences to the metrics, with their token stats from the start of the step.
    fn add_skipped(
        &mut self,
        actor: &Learner,
        experience: &mut Experience,
        skipped: &[usize],
        aggregator: Aggregator,
        totals: &mut LossTotals,
    ) -> Result<()> {
        let missing: Vec<usize> = skipped.iter().copied().filter(|&index| experience.lacks_old(index)).collect();
        for (index, stats) in self.current_stats(actor, experience, &missing, "old log-probs")? {
            experience.old[index] = Cow::Owned(stats);
        }
        for indices in skipped.chunks(SKIPPED_CHUNK) {
            let flat = FlatBatch::new(&experience.masks, indices);
            let stats = concatenate(indices.iter().map(|&index| &*experience.old[index]));
            let inputs = LossInputs::new(experience, flat, stats, aggregator, self.key);
            self.evaluate(&inputs, experience, aggregator, totals)?;
        }
        Ok(())
    }

    /// Runs an extra forward pass over the whole mini-batch when it is needed: by a policy loss that ranks the
    /// mini-batch's tokens, for example, or to normalize the importance weights in bypass mode. In bypass mode, that
    /// pass also gives the divisor of the weights, which is returned.
    fn prescore_mini_batch(
        &mut self,
        actor: &Learner,
        experience: &mut Experience,
        mini_batch: &[usize],
        aggregator: Aggregator,
    ) -> Result<Option<f64>> {
        let loss_needs_mini_batch = self.algorithm.policy_loss.descriptor().needs(Needs::MINI_BATCH);
        if !loss_needs_mini_batch && !self.bypass_correction.is_some_and(RolloutCorrection::normalizes) {
            return Ok(None);
        }
        let mut scored = self.current_stats(actor, experience, mini_batch, "ranking tokens")?;
        // The order of the results depends on the micro-batch size, and the plugin's input must not.
        scored.sort_by_key(|(index, _)| *index);
        let flat = FlatBatch::new(&experience.masks, &Vec::from_iter(scored.iter().map(|(index, _)| *index)));
        let stats = concatenate(scored.iter().map(|(_, stats)| stats));
        for (index, stats) in scored {
            if experience.lacks_old(index) {
                experience.old[index] = Cow::Owned(stats);
            }
        }
        let mut inputs = LossInputs::new(experience, flat, stats, aggregator, self.key);
        let divisor = self.bypass_correction.map(|correction| inputs.correct(experience.episodes, correction, None));
        if loss_needs_mini_batch {
            self.algorithm.policy_loss.prepare(&inputs.as_batch())?;
        }
        Ok(divisor)
    }

    /// The log-probabilities and entropies of the sequences at `indices` under the current weights.
    fn current_stats(
        &self,
        actor: &Learner,
        experience: &Experience,
        indices: &[usize],
        label: &str,
    ) -> Result<Vec<(usize, PolicyStats)>> {
        let temperature = self.settings.rollout.temperature;
        actor.batcher.token_stats(&actor.model, &experience.sequences, indices, temperature, StatsLevel::Entropy, label)
    }
}

/// All-gathers the old log-probabilities and entropies that each data-parallel worker took from its own forward passes.
/// `adopted` lists the sequences for which this worker did so.
fn all_gather_old_stats(actor: &Learner, experience: &mut Experience, adopted: Vec<usize>) -> Result<()> {
    let local = adopted.into_iter().map(|index| (index, std::mem::take(&mut experience.old[index]).into_owned()));
    for (index, stats) in actor.batcher.cluster.all_gather(local.collect())? {
        experience.old[index] = Cow::Owned(stats);
    }
    Ok(())
}

/// Concatenates the log-probabilities and entropies of several sequences.
fn concatenate<'a>(sequences: impl Iterator<Item = &'a PolicyStats>) -> PolicyStats {
    let mut all = PolicyStats::default();
    for stats in sequences {
        all.log_probs.extend(&stats.log_probs);
        all.entropy.extend(&stats.entropy);
    }
    all
}
