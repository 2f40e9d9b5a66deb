//! One step of every kind of training: a source gives a batch, an objective learns from it, and a guard judges that.

mod speed;

use std::time::Instant;

use anyhow::Result;
use rlhf_data::Batch;
use rlhf_host::Instance;
use rlhf_model::Cluster;
use rlhf_rollout::rewards::Rewards;
use rlhf_rollout::sources::{Ahead, Source};
use rlhf_settings::Settings;
use rlhf_track::{Events, Metrics, Step};
use rlhf_train::{Guard, Objective};

pub struct Trainer<'a> {
    pub settings: &'a Settings,
    pub cluster: &'a Cluster,
    pub source: Box<dyn Source + 'a>,
    /// They score validation too.
    pub rewards: Rewards,
    pub objective: Box<dyn Objective + 'a>,
    pub guard: Guard,
    pub events: Events,
}

impl Trainer<'_> {
    pub fn step(&mut self, number: usize) -> Result<(Batch, Metrics)> {
        let Self { settings, cluster, source, rewards, objective, guard, events } = self;
        let started = Instant::now();
        let flops = objective.flops();
        let mark = |phase| speed::mark(cluster, phase);
        let mut step = Step::new(number, events, &mark);

        let policy = objective.policy();
        let batch = source.next(policy, rewards, &mut step)?;
        if let tokens @ 1.. = policy.replayed_tokens() {
            step.metrics.set("training/replayed_route_tokens", tokens as f64);
        }
        step.enter("guard")?;
        let healthy = Guard::snapshot(&objective.learners(), settings)?;
        let rollbacks = guard.rollbacks();
        if let Some(health) = objective.step(&batch, guard.limits(settings), &mut step)? {
            guard.judge(health, healthy, objective.learners_mut(), settings, &mut step)?;
        }
        source.ahead().filter(|_| guard.rollbacks() > rollbacks).into_iter().for_each(Ahead::discard);
        objective.policy().forget_routes();
        step.leave()?;

        source.report(&mut step);
        batch.describe([settings.data.max_prompt_length, settings.data.max_response_length], &mut step.metrics);
        speed::report(&batch, started, objective.flops() - flops, cluster, &mut step)?;
        Ok((batch, step.metrics))
    }

    /// Waits for any sampling that goes on beside it.
    pub fn settle(&mut self) -> Result<()> {
        self.source.ahead().map_or(Ok(()), Ahead::settle)
    }

    /// With the names of their slots.
    pub fn plugins(&mut self) -> impl Iterator<Item = (&'static str, &mut Instance)> {
        self.rewards.plugins().chain(self.objective.plugins())
    }
}
