//! The actor's update, and a look at what it did.

use std::borrow::Cow;

use anyhow::Result;
use rlhf_core::Needs;
use rlhf_data::{Detail, Draws, PolicyStats};
use rlhf_model::StreamKey;
use rlhf_settings::Settings;
use rlhf_track::Step;
use rlhf_track::console::Bar;
use rlhf_track::statistics::mean;

use super::Ppo;
use super::algorithm::Algorithm;
use super::experience::Experience;
use super::loss_inputs::LossInputs;
use crate::columns::Flat;
use crate::correction::{Correction, warn_of_rejection};
use crate::learner::{Learner, Sums, Tally, UpdateLimits, Updates};
use crate::loss::{Aggregator, weigh};
use crate::objective::{Probe, divergence};
use crate::passes::policy_stats;

/// The most responses on which the actor is examined after its update.
const PROBED: usize = 64;
/// Sequences with no gradient whose metrics are worked out at once.
const IDLE_AT_ONCE: usize = 64;

impl Ppo<'_> {
    /// Also gives the KL's coefficient.
    pub(super) fn update_actor(
        &mut self,
        experience: &mut Experience,
        mini_batches: &[Vec<usize>],
        limits: UpdateLimits,
        step: &mut Step,
    ) -> Result<(Updates, f64)> {
        if mini_batches.is_empty() {
            return Ok(Default::default());
        }
        let Self { algorithm, settings, correction, actor, total_steps, .. } = self;
        let control = algorithm.kl_in_loss.as_mut().map(|term| &mut term.control);
        let planned = control.map_or(Ok(0.0), |control| control.coefficient(step.number, *total_steps))?;
        let kl_coefficient = limits.kl_floors.map_or(planned, |floors| planned.max(floors.in_loss));
        let key = Draws::Plugins.key(settings.seed, step.number, 0, 0);
        let bypass = correction.as_ref().filter(|correction| settings.algorithm.bypass && correction.acts());
        let mut loss = ActorLoss { algorithm, settings, bypass, kl_coefficient, key, has_kept_any: false };
        let bar = Bar::new("actor update", mini_batches.iter().map(Vec::len).sum());
        let updates = actor.update(mini_batches, limits, &mut step.metrics, |actor, mini_batch| {
            loss.gradients(actor, experience, mini_batch, &bar)
        })?;

        if bypass.is_some() && !loss.has_kept_any {
            warn_of_rejection("the policy loss no token", step.events);
        }
        if let Some(term) = &mut algorithm.kl_in_loss {
            term.observe(mean(&updates.reference_kls), experience.episodes.len())?;
            step.metrics.set("actor/kl_coef", kl_coefficient);
        }
        Ok((updates, kl_coefficient))
    }

    /// Looks at the actor as the update left it, so that harm is found before it is sampled from or saved.
    pub(super) fn probe(&self, experience: &Experience) -> Result<Option<Probe>> {
        let episodes = experience.episodes;
        let Learner { model, splitter, .. } = &self.actor;
        let probed: Vec<usize> = (0..episodes.len()).step_by(episodes.len().div_ceil(PROBED)).collect();
        let temperature = self.settings.rollout.temperature;
        let [mut kl, mut before, mut after] = [const { Vec::new() }; 3];
        for (at, stats) in splitter.describe(
            model,
            (&experience.sequences, &probed),
            (temperature, Detail::Entropy),
            "checking health",
        )? {
            kl.extend(experience.trained(at, &divergence(&stats.log_probs, &experience.ref_log_probs[at])));
            before.extend(experience.trained(at, &experience.old[at].entropy));
            after.extend(experience.trained(at, &stats.entropy));
        }
        Ok((!kl.is_empty()).then(|| Probe {
            reference_kl: mean(&kl),
            entropy: mean(&after),
            entropy_before: mean(&before),
        }))
    }
}

/// `policy loss - entropy_coeff × entropy + kl_coefficient × KL`, and any teacher's term.
struct ActorLoss<'a> {
    algorithm: &'a mut Algorithm,
    settings: &'a Settings,
    /// In bypass mode, what weighs and rejects the policy loss's tokens, by their current log-probabilities.
    bypass: Option<&'a Correction>,
    /// Whether that has left any token in any mini-batch.
    has_kept_any: bool,
    kl_coefficient: f64,
    /// Seeds the keys that the policy loss gets for each sequence.
    key: StreamKey,
}

impl ActorLoss<'_> {
    fn gradients(
        &mut self,
        actor: &Learner,
        experience: &mut Experience,
        mini_batch: &[usize],
        bar: &Bar,
    ) -> Result<Sums> {
        let episodes = experience.episodes;
        let temperature = self.settings.rollout.temperature as f32;
        let aggregator = actor.aggregator(&Flat::of(&experience.masks, mini_batch));
        // Each optimizer step gets keys of its own.
        self.key[3] += 1;
        let divisor = self.prepare(actor, experience, mini_batch, aggregator)?;

        let (idle, computed): (Vec<usize>, Vec<usize>) =
            mini_batch.iter().partition(|&&at| self.is_idle(experience, at));
        let mut adopted = Vec::new();
        let mut current = Vec::new();
        let (sums, mut tally) =
            actor.add_up(&actor.splitter.passes(&experience.sequences, &computed)?, bar, |members, sums, tally| {
                let pass =
                    actor.model.policy_pass(&actor.splitter.pack(&experience.sequences, members)?, temperature)?;
                let flat = Flat::of(&experience.masks, members);
                let stats = policy_stats(&pass.stats, Detail::Entropy);
                adopted.extend(experience.adopt_as_old(&flat, &pass.stats));
                let mut inputs = LossInputs::new(experience, flat, stats, aggregator, self.key);
                if let Some(correction) = self.bypass {
                    inputs.correct(episodes, correction, divisor);
                    current
                        .extend(members.iter().copied().zip(inputs.flat.split(&inputs.log_probs).map(<[f32]>::to_vec)));
                }

                let [d_log_probs, d_entropy] = self.terms(&inputs, experience, aggregator, tally)?;
                pass.backward(&d_log_probs, &d_entropy, sums)
            })?;
        let adopted =
            adopted.into_iter().map(|at| (at, std::mem::take(&mut experience.old[at]).into_owned())).collect();
        actor
            .splitter
            .cluster
            .pool(adopted)?
            .into_iter()
            .for_each(|(at, stats)| experience.old[at] = Cow::Owned(stats));
        self.count_idle(actor, experience, &idle, aggregator, &mut tally)?;
        bar.advance(idle.len());
        tally.metrics.set("perf/skipped_ratio", idle.len() as f64 / mini_batch.len() as f64);
        if let Some(correction) = self.bypass {
            let mut current = actor.splitter.cluster.pool(current)?;
            current.sort_by_key(|(index, _)| *index);
            let current: Vec<_> =
                current.iter().map(|(index, log_probs)| (&episodes[*index], &log_probs[..])).collect();
            let corrected = correction.apply_to(&current);
            self.has_kept_any |= corrected.masks.iter().any(|kept| kept.contains(&true));
            tally.metrics.extend(corrected.metrics);
        }
        Ok((sums, tally))
    }

    /// Adds these tokens' loss and metrics to `tally`, and gives the derivatives by their log-probabilities and
    /// entropies.
    fn terms(
        &mut self,
        inputs: &LossInputs,
        experience: &Experience,
        aggregator: Aggregator,
        tally: &mut Tally,
    ) -> Result<[Vec<f32>; 2]> {
        let drift = divergence(&inputs.log_probs, &inputs.flat.gather(|at| &experience.old[at].log_probs));
        tally.policy_kl += aggregator.token_mean(drift, &inputs.flat.mask);

        let policy = self.algorithm.policy_loss.loss(&inputs.as_batch())?;
        policy.metrics.iter().for_each(|(name, share)| tally.metrics.add(name, share));
        tally.metrics.add("actor/pg_loss", policy.loss);
        let mut loss = policy.loss;
        let mut d_log_probs = policy.gradient;

        let entropy_coeff = self.settings.actor.entropy_coeff;
        let entropy: f64 = weigh(&inputs.weights, &inputs.entropy).sum();
        let mut d_entropy: Vec<f32> = inputs.weights.iter().map(|weight| -entropy_coeff as f32 * weight).collect();
        tally.metrics.add("actor/entropy_loss", entropy);
        loss -= entropy_coeff * entropy;

        if let Some(term) = &mut self.algorithm.kl_in_loss {
            let tokens = term.estimator.divergence(&inputs.log_probs, &inputs.ref_log_probs)?;
            let kl: f64 = weigh(&inputs.weights, &tokens.values).sum();
            for (d_log_prob, slope) in d_log_probs.iter_mut().zip(weigh(&inputs.weights, &tokens.derivatives)) {
                *d_log_prob += (self.kl_coefficient * slope) as f32;
            }
            tally.metrics.add("actor/kl_loss", kl);
            tally.reference_kl += aggregator.token_mean(tokens.values, &inputs.flat.mask);
            loss += self.kl_coefficient * kl;
        }

        if let Some(term) = &mut self.algorithm.distillation {
            let teacher = inputs.flat.gather(|at| &experience.teacher_log_probs[at]);
            let (value, slopes) = term.loss(inputs, &teacher, aggregator, &mut tally.metrics)?;
            let mut weight = self.settings.teacher.coef;
            if !self.settings.teacher.use_task_rewards {
                (loss, weight) = (0.0, 1.0);
                [&mut d_log_probs, &mut d_entropy].into_iter().for_each(|all| all.fill(0.0));
            }
            d_log_probs.iter_mut().zip(slopes).for_each(|(sum, slope)| *sum += weight as f32 * slope);
            loss += weight * value;
        }

        tally.loss += loss;
        Ok([d_log_probs, d_entropy])
    }

    /// Whether a sequence can add nothing to the gradient.
    fn is_idle(&self, experience: &Experience, at: usize) -> bool {
        let Algorithm { policy_loss, kl_in_loss, distillation, .. } = &*self.algorithm;
        let Settings { actor, guard, .. } = self.settings;
        let is_regularised = actor.entropy_coeff != 0.0 || actor.learning.router_loss_coef != 0.0;
        let has_other_terms = kl_in_loss.is_some() || distillation.is_some() || is_regularised;
        // These decide by how far every sequence has moved.
        let is_watched = self.bypass.is_some() || guard.target_kl.is_some();
        policy_loss.descriptor().needs(Needs::ONLY_ADVANTAGED)
            && !has_other_terms
            && !is_watched
            && experience.trained(at, &experience.advantages[at]).all(|advantage| advantage == 0.0)
    }

    /// Sequences that were left out of the passes count in the metrics as they were at the step's start.
    fn count_idle(
        &mut self,
        actor: &Learner,
        experience: &mut Experience,
        idle: &[usize],
        aggregator: Aggregator,
        tally: &mut Tally,
    ) -> Result<()> {
        if idle.is_empty() {
            return Ok(());
        }
        let unknown: Vec<usize> = idle.iter().copied().filter(|&at| experience.lacks_old(at)).collect();
        let wanted = (&experience.sequences, &unknown[..]);
        let temperature = self.settings.rollout.temperature;
        for (at, stats) in
            actor.splitter.describe(&actor.model, wanted, (temperature, Detail::Entropy), "old log-probs")?
        {
            experience.old[at] = Cow::Owned(stats);
        }
        for members in idle.chunks(IDLE_AT_ONCE) {
            let flat = Flat::of(&experience.masks, members);
            let stats = joined(members.iter().map(|&at| &*experience.old[at]));
            self.terms(&LossInputs::new(experience, flat, stats, aggregator, self.key), experience, aggregator, tally)?;
        }
        Ok(())
    }

    /// Looks at the whole mini-batch under the current weights, if the policy loss or bypass mode needs that. Gives
    /// what the latter's importance weights are to be divided by.
    fn prepare(
        &mut self,
        actor: &Learner,
        experience: &mut Experience,
        mini_batch: &[usize],
        aggregator: Aggregator,
    ) -> Result<Option<f64>> {
        let is_wanted = self.algorithm.policy_loss.descriptor().needs(Needs::MINI_BATCH);
        if !is_wanted && !self.bypass.is_some_and(Correction::normalizes) {
            return Ok(None);
        }
        let episodes = experience.episodes;
        let temperature = self.settings.rollout.temperature;
        let mut scored = actor.splitter.describe(
            &actor.model,
            (&experience.sequences, mini_batch),
            (temperature, Detail::Entropy),
            "ranking tokens",
        )?;
        // The order of the passes depends on their size, and the plugin's view must not.
        scored.sort_by_key(|(index, _)| *index);
        let flat = Flat::of(&experience.masks, &Vec::from_iter(scored.iter().map(|(at, _)| *at)));
        let stats = joined(scored.iter().map(|(_, stats)| stats));
        for (at, stats) in scored {
            if experience.lacks_old(at) {
                experience.old[at] = Cow::Owned(stats);
            }
        }
        let mut inputs = LossInputs::new(experience, flat, stats, aggregator, self.key);
        let divisor = self.bypass.map(|correction| inputs.correct(episodes, correction, None));
        if is_wanted {
            self.algorithm.policy_loss.prepare(&inputs.as_batch())?;
        }
        Ok(divisor)
    }
}

/// Several responses' log-probabilities and entropies, end to end.
fn joined<'a>(each: impl Iterator<Item = &'a PolicyStats>) -> PolicyStats {
    let (log_probs, entropy) = each.flat_map(|it| it.log_probs.iter().copied().zip(it.entropy.iter().copied())).unzip();
    PolicyStats { log_probs, entropy, ..PolicyStats::default() }
}
