//! One PPO step: sample or read, score, estimate advantages, update the critic, update the actor.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use rlhf_core::{AdvantageBatch, Needs};
use rlhf_data::Tokenizer;
use rlhf_model::{Model, Pack, Sampling};
use rlhf_track::Metrics;
use rlhf_track::console::Bar;

use crate::Draws;
use crate::dataset::Example;
use crate::learner::Learner;
use crate::loss::penalise;
use crate::plugins::Algorithm;
use crate::policy::{Responder, evaluate};
use crate::rewards::Rewards;
use crate::settings::{Importance, Settings};
use crate::statistics::{self, Clock};
use crate::trajectory::{Flat, Trajectory};
use crate::update::{ActorObjective, MEASURED_KL, critic_gradients};

pub struct Trainer<'a> {
    pub settings: &'a Settings,
    pub tokenizer: &'a Tokenizer,
    pub algorithm: Algorithm,
    pub rewards: Rewards,
    pub actor: Learner,
    pub critic: Option<Learner>,
    pub reference: Option<Model>,
    /// `None` when training on stored trajectories.
    pub responder: Option<Responder>,
    /// For each stored row that has been used. Neither the row nor the reference changes between epochs.
    pub known_ref_log_probs: HashMap<usize, Vec<f32>>,
    pub total_steps: usize,
}

impl Trainer<'_> {
    /// `step` counts from 1.
    pub fn step(&mut self, step: usize, examples: &[&Example]) -> Result<Metrics> {
        let (mut metrics, mut clock) = (Metrics::default(), Clock::start());
        self.take_flops();

        let batch = &mut self.collect(step, examples)?;
        let baselines = self.greedy_baselines(examples)?;
        clock.lap("gen");

        self.rewards.score(batch, self.tokenizer)?;
        self.rewards.shape(batch, &mut self.algorithm.shapers, self.tokenizer, &mut metrics)?;
        clock.lap("reward");

        let critic_is_warming_up = self.critic.is_some() && step < self.settings.critic.warmup;
        let actor_updates = if critic_is_warming_up { Vec::new() } else { self.mini_batches(&self.actor, step, batch) };
        self.old_log_probs(batch, actor_updates.first(), &mut metrics)?;
        clock.lap("old_log_prob");

        self.ref_log_probs(batch)?;
        clock.lap("ref");

        self.values(batch)?;
        clock.lap("values");

        self.kl_penalty(step, batch, &mut metrics)?;
        self.advantages(batch, &baselines)?;
        clock.lap("adv");

        metrics.extend(self.update_critic(step, batch)?);
        clock.lap("update_critic");

        metrics.extend(self.update_actor(step, batch, &actor_updates)?);
        clock.lap("update_actor");

        statistics::describe(batch, self.settings, &self.actor, &mut metrics);
        clock.report(batch, self.take_flops(), &mut metrics);
        Ok(metrics)
    }

    fn collect<'a>(&self, step: usize, examples: &[&'a Example]) -> Result<Vec<Trajectory<'a>>> {
        let Some(responder) = &self.responder else {
            return Ok(examples.iter().filter_map(|e| Some(Trajectory::new(e, e.stored.clone()?))).collect());
        };
        let key = |row, sample| Draws::Sampling.key(self.settings.seed, step, row, sample);
        responder.respond(&self.actor.model, examples, key, "sampling")
    }

    /// For each trajectory, the score of the greedy response to its prompt, if the estimator needs that.
    fn greedy_baselines(&mut self, examples: &[&Example]) -> Result<Vec<f32>> {
        let Some(responder) = self.responder.as_ref().filter(|_| self.algorithm.advantage_needs(Needs::BASELINES))
        else {
            return Ok(Vec::new());
        };
        let mut greedy = responder.with(Sampling::GREEDY, 1).respond(
            &self.actor.model,
            examples,
            |_, _| [0; 4],
            "greedy baseline",
        )?;
        // Shaped like the rewards that it is compared with.
        self.rewards.score(&mut greedy, self.tokenizer)?;
        self.rewards.shape(&mut greedy, &mut self.algorithm.shapers, self.tokenizer, &mut Metrics::default())?;
        Ok(greedy.iter().flat_map(|trajectory| vec![trajectory.rewards.iter().sum(); responder.n]).collect())
    }

    /// Computes only what no other pass gives. The sampler has described its own tokens; and unless the advantages
    /// need them sooner, the actor's first update will describe its mini-batch, before any weight has changed.
    fn old_log_probs(
        &self,
        batch: &mut [Trajectory],
        first_update: Option<&Vec<usize>>,
        metrics: &mut Metrics,
    ) -> Result<()> {
        let Settings { rollout, algorithm, .. } = self.settings;
        let recompute =
            self.responder.is_some() && (rollout.recompute_log_probs || algorithm.importance != Importance::Off);
        let needed_sooner = self.algorithm.kl_in_reward.is_some()
            || self.algorithm.advantage_needs(Needs::OLD_LOG_PROBS)
            || self.algorithm.advantage_needs(Needs::SUM_PI_SQUARED);
        let deferred: BTreeSet<usize> =
            first_update.filter(|_| !needed_sooner).into_iter().flatten().copied().collect();
        let is_wanted = |index: &usize| recompute || (batch[*index].old.is_empty() && !deferred.contains(index));
        let wanted: Vec<usize> = (0..batch.len()).filter(is_wanted).collect();

        let sampled = if recompute { Flat::all(batch).old(|stats| stats.log_prob) } else { Vec::new() };
        let score = |pack: &Pack| self.actor.model.token_stats(pack, rollout.temperature as f32);
        for (index, stats) in evaluate(batch, &wanted, self.actor.limits, "old log-probs", score)? {
            batch[index].old = stats;
        }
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
        let score = |pack: &Pack| reference.token_stats(pack, self.settings.rollout.temperature as f32);
        for (index, stats) in evaluate(batch, &wanted, self.actor.limits, "reference", score)? {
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
        for (index, values) in evaluate(batch, &all, critic.limits, "values", |pack| critic.model.values(pack))? {
            batch[index].values = values;
        }
        Ok(())
    }

    fn kl_penalty(&mut self, step: usize, batch: &mut [Trajectory], metrics: &mut Metrics) -> Result<()> {
        let Some(term) = &mut self.algorithm.kl_in_reward else { return Ok(()) };
        let (coefficient, count) = (term.control.coefficient(step, self.total_steps)?, batch.len());
        // The mean over sequences of each one's mean.
        let mut kl = 0.0;
        for trajectory in batch {
            let log_probs = [&trajectory.old_log_probs()[..], &trajectory.ref_log_probs];
            kl += penalise(
                &mut trajectory.rewards,
                &trajectory.response.mask,
                log_probs,
                &mut term.estimator,
                coefficient,
            )? / count as f64;
        }
        metrics.set("actor/reward_kl_penalty", kl);
        metrics.set("actor/reward_kl_penalty_coeff", coefficient);
        term.control.observe(kl, count)
    }

    fn advantages(&mut self, batch: &mut [Trajectory], baselines: &[f32]) -> Result<()> {
        let flat = Flat::all(batch);
        // Online, a group is the responses to one row. Stored rows come with their groups.
        let mut numbers = HashMap::new();
        let number = |Trajectory { example, .. }: &Trajectory| {
            let next = numbers.len() as u32;
            *numbers.entry(if example.stored.is_some() { example.group } else { example.index }).or_insert(next)
        };
        let group_ids: Vec<u32> = batch.iter().map(number).collect();
        let (rewards, values) = (flat.column(|t| &t.rewards), flat.column(|t| &t.values));
        let (old_log_probs, sum_pi_squared) =
            (flat.old(|stats| stats.log_prob), flat.old(|stats| stats.sum_pi_squared));
        let components = statistics::reward_components(batch);
        let components: Vec<(&str, &[f32])> =
            components.iter().map(|(name, values)| (name.as_str(), &values[..])).collect();

        let mut input = AdvantageBatch::default();
        (input.offsets, input.mask, input.group_ids) = (&flat.offsets, &flat.mask, &group_ids);
        (input.rewards, input.values, input.baselines) = (&rewards, &values, baselines);
        (input.old_log_probs, input.sum_pi_squared, input.components) = (&old_log_probs, &sum_pi_squared, &components);
        let estimate = self.algorithm.advantage.estimate(&input)?;

        let (advantages, returns) = (flat.split(&estimate.advantages), flat.split(&estimate.returns));
        for (trajectory, estimate) in batch.iter_mut().zip(advantages.into_iter().zip(returns)) {
            (trajectory.advantages, trajectory.returns) = estimate;
        }
        Ok(())
    }

    fn update_critic(&mut self, step: usize, batch: &[Trajectory]) -> Result<Metrics> {
        let updates = self.critic.as_ref().map(|critic| self.mini_batches(critic, step, batch));
        let (Some(critic), Some(updates)) = (&mut self.critic, updates) else { return Ok(Metrics::default()) };
        let bar = Bar::new("critic update", updates.iter().map(Vec::len).sum());
        let range = self.settings.critic.cliprange_value as f32;
        critic
            .update(&updates, |critic, mini_batch, sums| critic_gradients(critic, batch, mini_batch, range, sums, &bar))
    }

    fn update_actor(&mut self, step: usize, batch: &mut [Trajectory], updates: &[Vec<usize>]) -> Result<Metrics> {
        if updates.is_empty() {
            return Ok(Metrics::default());
        }
        let control = self.algorithm.kl_in_loss.as_mut().map(|term| &mut term.control);
        let kl_coefficient = control.map_or(Ok(0.0), |control| control.coefficient(step, self.total_steps))?;
        let key = Draws::Plugins.key(self.settings.seed, step, 0, 0);
        let mut objective =
            ActorObjective { algorithm: &mut self.algorithm, settings: self.settings, kl_coefficient, key };
        let bar = Bar::new("actor update", updates.iter().map(Vec::len).sum());
        let mut metrics = self
            .actor
            .update(updates, |actor, mini_batch, sums| objective.gradients(actor, batch, mini_batch, sums, &bar))?;

        if let (Some(term), Some(kl)) = (&mut self.algorithm.kl_in_loss, metrics.remove(MEASURED_KL)) {
            term.control.observe(kl, batch.len())?;
            metrics.set("actor/kl_coef", kl_coefficient);
        }
        Ok(metrics)
    }

    fn mini_batches(&self, learner: &Learner, step: usize, batch: &[Trajectory]) -> Vec<Vec<usize>> {
        let n = self.responder.as_ref().map_or(1, |responder| responder.n);
        learner.mini_batches(batch.len(), n, Draws::MiniBatches.key(self.settings.seed, step, 0, 0))
    }

    fn take_flops(&self) -> u64 {
        let learners = [&self.actor].into_iter().chain(&self.critic).map(|learner| &learner.model);
        learners.chain(&self.reference).map(Model::take_flops).sum()
    }
}
