//! One training step: a source supplies a batch, an objective learns from it, and a guard checks the result.

mod speed;

use std::time::Instant;

use anyhow::Result;
use rlhf_data::Batch;
use rlhf_host::Instance;
use rlhf_model::Cluster;
use rlhf_rewards::Rewards;
use rlhf_rollout::sources::Source;
use rlhf_track::{Events, Metrics, StepContext};
use rlhf_train::{Guard, Objective};

use crate::spec::RunSpec;

pub struct Trainer<'a> {
    pub spec: &'a RunSpec,
    pub cluster: &'a Cluster,
    pub source: Box<dyn Source + 'a>,
    /// Validation uses these rewards too.
    pub rewards: Rewards,
    pub objective: Box<dyn Objective + 'a>,
    /// Limits the updates, and detects or rolls back a step that destabilizes training.
    pub guard: Guard,
    pub events: Events,
}

impl Trainer<'_> {
    pub fn step(&mut self, number: usize) -> Result<(Batch, Metrics)> {
        let Self { spec, cluster, source, rewards, objective, guard, events } = self;
        let settings = &spec.settings;
        let started = Instant::now();
        let flops_before = objective.flops();
        let on_new_phase = |phase| speed::mark_phase(cluster, phase);
        let mut step = StepContext::new(number, events, &on_new_phase);

        let batch = source.next(objective.policy(), rewards, &mut step)?;
        if !batch.routes.is_empty() {
            step.metrics.set("training/replayed_route_tokens", batch.routes.len() as f64);
        }

        // `enter` starts a timed phase. The guard's phase covers both its snapshot and its checks after the update.
        step.enter("guard")?;
        let snapshot = Guard::snapshot(&objective.learners(), settings)?;
        let rollbacks_before = guard.rollbacks();
        if let Some(health) = objective.step(&batch, guard.limits(settings), &mut step)? {
            guard.judge(health, snapshot, objective.learners_mut(), settings, &mut step)?;
        }
        let has_rolled_back = guard.rollbacks() > rollbacks_before;
        if has_rolled_back && let Some(rollouts) = source.async_rollouts() {
            // The queued rollouts were sampled from weights that the rollback has undone.
            rollouts.discard();
        }
        step.leave()?;

        source.report(&mut step);
        batch.add_metrics(settings.data.max_prompt_length, settings.data.max_response_length, &mut step.metrics);
        speed::add_metrics(&batch, started, objective.flops() - flops_before, cluster, &mut step)?;
        Ok((batch, step.metrics))
    }

    /// Waits until any asynchronous rollouts that are in progress have finished.
    pub fn wait_for_rollouts(&mut self) -> Result<()> {
        match self.source.async_rollouts() {
            Some(rollouts) => rollouts.wait_until_idle(),
            None => Ok(()),
        }
    }

    /// Returns each plugin with the name of its slot, which is its key under `plugins` in the settings.
    pub fn plugins(&mut self) -> impl Iterator<Item = (&'static str, &mut Instance)> {
        let curriculum = self.source.curriculum().map(|plugin| ("curriculum", plugin));
        self.rewards.plugins().chain(self.objective.plugins()).chain(curriculum)
    }
}
