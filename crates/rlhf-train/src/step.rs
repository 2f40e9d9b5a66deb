//! One PPO step: sample or read, score, estimate advantages, update the critic, update the actor.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use rlhf_core::{AdvantageBatch, Needs};
use rlhf_data::Tokenizer;
use rlhf_model::{Model, TokenStats};
use rlhf_track::Metrics;
use rlhf_track::console::Bar;

use crate::clock::Clock;
use crate::correction::{Corrected, Correction};
use crate::dataset::Dataset;
use crate::events::Events;
use crate::guard::{Guard, KlPlace};
use crate::learner::{Learner, Updates};
use crate::loss::{count, penalise};
use crate::order::Order;
use crate::plugins::Algorithm;
use crate::policy::Responder;
use crate::rewards::Rewards;
use crate::settings::Settings;
use crate::trajectory::{Flat, Trajectory, group_numbers};
use crate::update::{ActorObjective, MEASURED_KL, critic_gradients};
use crate::{Draws, interrupt, statistics};

const ALL_REJECTED: &str = "all_rejected";
const LOOSEN: &str = "loosen algorithm.rejection_threshold";

/// `collect.rs` has its methods for drawing a batch, and `guard.rs` those for judging an update.
pub struct Trainer<'a> {
    pub settings: &'a Settings,
    pub tokenizer: &'a Tokenizer,
    pub data: Dataset,
    pub order: Order,
    /// The batches drawn so far.
    pub position: usize,
    /// `None` when training on stored trajectories.
    pub responder: Option<Responder>,
    pub rewards: Rewards,
    pub algorithm: Algorithm,
    pub correction: Option<Correction>,
    pub actor: Learner,
    pub critic: Option<Learner>,
    pub reference: Option<Model>,
    /// For each stored row that has been used. Neither the row nor the reference changes between epochs.
    pub known_ref_log_probs: HashMap<usize, Vec<f32>>,
    pub guard: Guard,
    pub events: Events,
}

impl Trainer<'_> {
    /// `step` counts from 1.
    pub fn step(&mut self, step: usize) -> Result<(Vec<Trajectory>, Metrics)> {
        let (mut metrics, flops) = (Metrics::default(), self.flops());
        let mut clock = Clock::start(self.actor.splitter.cluster.kernels.clone());

        let mut collected = self.collect(step, &mut metrics, &mut clock)?;
        let batch = &mut collected[..];

        clock.enter("old_log_prob")?;
        let critic_is_warming_up = self.critic.is_some() && step < self.settings.critic.warmup;
        let actor_updates = if critic_is_warming_up { Vec::new() } else { self.mini_batches(&self.actor, step, batch) };
        self.old_log_probs(batch, actor_updates.first(), &mut metrics)?;

        clock.enter("ref")?;
        self.ref_log_probs(batch)?;

        clock.enter("values")?;
        self.values(batch)?;

        clock.enter("adv")?;
        self.kl_penalty(step, batch, &mut metrics)?;
        if self.correct(batch, &mut metrics) {
            self.advantages(batch)?;

            // From here on weights change, so a signal waits for the step's end.
            clock.enter("guard")?;
            let (_hold, healthy) = (interrupt::hold(), self.snapshot()?);

            clock.enter("update_critic")?;
            let critic = self.update_critic(step, batch)?;

            clock.enter("update_actor")?;
            let actor = self.update_actor(step, batch, &actor_updates)?;

            clock.enter("guard")?;
            self.judge(batch, [critic, actor], healthy, &mut metrics)?;
        }

        clock.leave()?;
        statistics::describe(batch, self.settings, &self.actor, &mut metrics);
        clock.report(batch, self.flops() - flops, &mut metrics)?;
        Ok((collected, metrics))
    }

    /// Computes only what no other pass gives. The sampler has described its own tokens, if exactly; and unless
    /// something needs them sooner, the actor's first update will describe its mini-batch, before any weight has
    /// changed.
    fn old_log_probs(
        &self,
        batch: &mut [Trajectory],
        first_update: Option<&Vec<usize>>,
        metrics: &mut Metrics,
    ) -> Result<()> {
        let Settings { rollout, algorithm, .. } = self.settings;
        let recompute = self.responder.is_some()
            && (rollout.recompute_log_probs || (self.correction.is_some() && !algorithm.bypass));
        if !self.actor.model.kernels().decoding_is_exact() && !recompute && !algorithm.bypass {
            // Decoding rounds differently, which the ratio would take for a change of the policy.
            batch.iter_mut().for_each(|trajectory| trajectory.old.clear());
        }
        let needed_sooner = self.correction.is_some()
            || self.algorithm.kl_in_reward.is_some()
            || self.algorithm.advantage_needs(Needs::OLD_LOG_PROBS)
            || self.algorithm.advantage_needs(Needs::SUM_PI_SQUARED);
        let deferred: BTreeSet<usize> =
            first_update.filter(|_| !needed_sooner).into_iter().flatten().copied().collect();
        let is_wanted = |index: &usize| recompute || (batch[*index].old.is_empty() && !deferred.contains(index));
        let wanted: Vec<usize> = (0..batch.len()).filter(is_wanted).collect();

        let sampled = if recompute { Flat::all(batch).old(|stats| stats.log_prob) } else { Vec::new() };
        for (index, stats) in self.token_stats(&self.actor.model, batch, &wanted, "old log-probs")? {
            batch[index].old = stats;
        }
        batch.iter_mut().for_each(|trajectory| trajectory.is_bypassed = algorithm.bypass);
        statistics::compare_with_sampler(&sampled, &Flat::all(batch).old(|stats| stats.log_prob), metrics);
        Ok(())
    }

    fn ref_log_probs(&mut self, batch: &mut [Trajectory]) -> Result<()> {
        let Some(reference) = &self.reference else { return Ok(()) };
        for trajectory in batch.iter_mut() {
            trajectory.ref_log_probs =
                self.known_ref_log_probs.get(&trajectory.example.index).cloned().unwrap_or_default();
        }
        let wanted: Vec<usize> = (0..batch.len()).filter(|&index| batch[index].ref_log_probs.is_empty()).collect();
        for (index, stats) in self.token_stats(reference, batch, &wanted, "reference")? {
            let trajectory = &mut batch[index];
            trajectory.ref_log_probs = stats.iter().map(|stats| stats.log_prob).collect();
            if self.responder.is_none() {
                self.known_ref_log_probs.insert(trajectory.example.index, trajectory.ref_log_probs.clone());
            }
        }
        Ok(())
    }

    fn values(&self, batch: &mut [Trajectory]) -> Result<()> {
        let Some(critic) = &self.critic else { return Ok(()) };
        let all: Vec<usize> = (0..batch.len()).collect();
        for (index, values) in critic.splitter.evaluate(&critic.model, (batch, &all), "values", Model::values)? {
            batch[index].values = values;
        }
        Ok(())
    }

    fn kl_penalty(&mut self, step: usize, batch: &mut [Trajectory], metrics: &mut Metrics) -> Result<()> {
        let Some(term) = &mut self.algorithm.kl_in_reward else { return Ok(()) };
        let (planned, count) = (term.control.coefficient(step, self.order.steps)?, batch.len());
        let coefficient = self.guard.kl_coefficient(KlPlace::Reward, planned, self.settings);
        // The mean over sequences of each one's mean.
        let mut kl = 0.0;
        for trajectory in batch {
            let log_probs = [&trajectory.old_log_probs()[..], &trajectory.ref_log_probs];
            let (rewards, mask) = (&mut trajectory.rewards, &trajectory.response.mask);
            kl += penalise(rewards, mask, log_probs, &mut term.estimator, coefficient)? / count as f64;
        }
        metrics.set("actor/reward_kl_penalty", kl);
        metrics.set("actor/reward_kl_penalty_coeff", coefficient);
        term.observe(kl, count)
    }

    /// Weighs and masks the responses whose sampling log-probabilities are known. Says whether any is left to learn
    /// from.
    fn correct(&mut self, batch: &mut [Trajectory], metrics: &mut Metrics) -> bool {
        let Some(correction) = &self.correction else { return true };
        let old: Vec<_> = batch.iter().map(|trajectory| (trajectory, trajectory.starting_log_probs())).collect();
        let Corrected { weights, masks, metrics: gap, .. } = correction.apply_to(&old);
        metrics.extend(gap);
        if self.settings.algorithm.bypass {
            // Each update decides for itself, by the policy as it then is.
            return true;
        }

        let mut weights = weights.into_iter().flatten();
        for (trajectory, kept) in batch.iter_mut().zip(masks) {
            trajectory.importance = weights.next().unwrap_or_default();
            trajectory.reject(kept);
        }
        // Whitening needs two tokens.
        let is_empty = !self.settings.algorithm.rejection.is_empty() && count(&Flat::all(batch).mask) < 2;
        if is_empty {
            self.events
                .raise(ALL_REJECTED, format!("rejection left nothing to train on, so there was no update; {LOOSEN}"));
        }
        !is_empty
    }

    fn advantages(&mut self, batch: &mut [Trajectory]) -> Result<()> {
        let (flat, group_ids) = (Flat::all(batch), group_numbers(batch));
        let (rewards, values) = (flat.column(|t| &t.rewards), flat.column(|t| &t.values));
        let (old_log_probs, sum_pi_squared) = (flat.old_log_probs(), flat.old(|stats| stats.sum_pi_squared));
        let baselines: Vec<f32> = batch.iter().filter_map(|trajectory| trajectory.baseline).collect();
        let components = statistics::reward_components(batch);
        let components: Vec<(&str, &[f32])> =
            components.iter().map(|(name, values)| (name.as_str(), &values[..])).collect();

        let mut input = AdvantageBatch::default();
        (input.offsets, input.mask, input.group_ids) = (&flat.offsets, &flat.mask, &group_ids);
        (input.rewards, input.values, input.baselines) = (&rewards, &values, &baselines);
        (input.old_log_probs, input.sum_pi_squared, input.components) = (&old_log_probs, &sum_pi_squared, &components);
        let estimate = self.algorithm.advantage.estimate(&input)?;

        let (advantages, returns) = (flat.split(&estimate.advantages), flat.split(&estimate.returns));
        for (trajectory, estimate) in batch.iter_mut().zip(advantages.into_iter().zip(returns)) {
            (trajectory.advantages, trajectory.returns) = estimate;
        }
        Ok(())
    }

    fn update_critic(&mut self, step: usize, batch: &[Trajectory]) -> Result<Updates> {
        let updates = self.critic.as_ref().map(|critic| self.mini_batches(critic, step, batch));
        let (Some(critic), Some(updates)) = (&mut self.critic, updates) else { return Ok(Updates::default()) };
        let bar = Bar::new("critic update", updates.iter().map(Vec::len).sum());
        let range = self.settings.critic.cliprange_value as f32;
        critic.update(&updates, self.guard.brakes(self.settings), |critic, mini_batch| {
            critic_gradients(critic, batch, mini_batch, range, &bar)
        })
    }

    fn update_actor(&mut self, step: usize, batch: &mut [Trajectory], updates: &[Vec<usize>]) -> Result<Updates> {
        if updates.is_empty() {
            return Ok(Updates::default());
        }
        let control = self.algorithm.kl_in_loss.as_mut().map(|term| &mut term.control);
        let planned = control.map_or(Ok(0.0), |control| control.coefficient(step, self.order.steps))?;
        let kl_coefficient = self.guard.kl_coefficient(KlPlace::Loss, planned, self.settings);
        let key = Draws::Plugins.key(self.settings.seed, step, 0, 0);
        let bypass = self.correction.as_ref().filter(|correction| self.settings.algorithm.bypass && correction.acts());
        let (algorithm, settings) = (&mut self.algorithm, self.settings);
        let mut objective = ActorObjective { algorithm, settings, bypass, kl_coefficient, key, has_kept_any: false };
        let bar = Bar::new("actor update", updates.iter().map(Vec::len).sum());
        let mut done = self.actor.update(updates, self.guard.brakes(self.settings), |actor, mini_batch| {
            objective.gradients(actor, batch, mini_batch, &bar)
        })?;

        if bypass.is_some() && !objective.has_kept_any {
            self.events.raise(ALL_REJECTED, format!("rejection left the policy loss no token; {LOOSEN}"));
        }
        if let Some(term) = &mut self.algorithm.kl_in_loss {
            done.metrics.remove(MEASURED_KL).map(|kl| term.observe(kl, batch.len())).transpose()?;
            done.metrics.set("actor/kl_coef", kl_coefficient);
        }
        Ok(done)
    }

    pub fn token_stats(
        &self,
        model: &Model,
        batch: &[Trajectory],
        indices: &[usize],
        label: &str,
    ) -> Result<Vec<(usize, Vec<TokenStats>)>> {
        let temperature = self.settings.rollout.temperature as f32;
        self.actor.splitter.evaluate(model, (batch, indices), label, |model, pack| model.token_stats(pack, temperature))
    }

    fn mini_batches(&self, learner: &Learner, step: usize, batch: &[Trajectory]) -> Vec<Vec<usize>> {
        let n = self.responder.as_ref().map_or(1, |responder| responder.n);
        learner.mini_batches(batch.len(), n, Draws::MiniBatches.key(self.settings.seed, step, 0, 0))
    }

    fn flops(&self) -> u64 {
        let learners = [&self.actor].into_iter().chain(&self.critic).map(|learner| &learner.model);
        learners.chain(&self.reference).map(|model| model.flops.linear()).sum()
    }
}
