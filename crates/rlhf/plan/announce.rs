//! What a run says at its start.

use anyhow::Result;
use rlhf_core::Needs;
use rlhf_data::Shape;
use rlhf_model::Footprint;
use rlhf_rollout::Dataset;
use rlhf_settings::{Objective, Settings};
use rlhf_track::console;
use rlhf_track::statistics::GB;

use super::job::Job;
use super::{Plan, device, plugins};

impl Plan {
    /// Says what will be done, and what was given but plays no part.
    pub fn announce(&mut self) -> Result<()> {
        let settings = self.settings();
        let Settings { data, rollout, .. } = settings;
        self.job.announce_demo();
        let device = device::describe(&*self.job.cluster.kernels);
        let memory = self.sizing().budget(settings)?.peak() as f64 / GB;
        console::note(format!("model: {}, on {device}, in about {memory:.1} GB", self.job.actor.name()));
        console::note(self.sizing().describe(settings)?);
        let Job { cluster, machines, strategies, .. } = &self.job;
        if machines.ranks > 1 {
            console::note(machines.describe(cluster.ranks.plan, &self.job.actor.config));
            strategies.lock().iter().for_each(|strategy| console::note(plugins::describe("parallel", strategy)));
        }
        let unit = |data: &Dataset| match settings.objective.shape() {
            Shape::Pairs => "pairs",
            Shape::Demonstrations => "demonstrations",
            Shape::Prompts if data.is_offline => "stored trajectories",
            Shape::Prompts => "prompts",
        };
        let held_out = self.val.as_ref().map_or("0 prompts".into(), |val| format!("{} {}", val.count(), unit(val)));
        let unit = unit(&self.train);
        let responses = format!(" × {} = {} responses", rollout.n, data.batch_size * rollout.n);
        let responses = if self.train.is_offline { "" } else { &responses };
        console::note(format!("data: {} {unit}, and {held_out} for validation", self.train.count()));
        let updates = self.learners(settings).map(|(name, learning)| {
            let count = data.batch_size.div_ceil(learning.mini_batch_size) * learning.epochs;
            format!("{count} {name} update{} of {} {unit}", if count == 1 { "" } else { "s" }, learning.mini_batch_size)
        });
        let updates = updates.collect::<Vec<_>>().join(" and ");
        console::note(format!(
            "steps: {}, each of {} {unit}{responses}, with {updates}",
            self.order.steps, data.batch_size
        ));
        for (slot, instance) in self.plugins() {
            console::note(plugins::describe(slot, instance));
        }
        self.job
            .task_notes()
            .chain(self.rewards.describe())
            .chain(self.job.config.not_applying())
            .for_each(console::note);
        self.warn_of_settings();
        self.warn_of_sizes()
    }

    fn warn_of_settings(&self) {
        let settings @ Settings { rollout, trainer, .. } = self.settings();
        let without_log_probs = self.train.count() - self.train.rows_with_log_probs();
        if settings.objective == Objective::Dpo && self.train.rows_with_margins() > 0 {
            console::note("the rows' `margin` is given to the loss; of rlhf's own, only that of `rlhf reward` uses it");
        }
        if settings.objective == Objective::Ppo && self.train.is_offline && without_log_probs > 0 {
            console::note(format!(
                "{without_log_probs} rows have no `rollout_log_probs`, so the policy at the start of each step stands \
                 in for the one that wrote them"
            ));
        }
        if trainer.steps.is_some_and(|steps| steps > self.order.steps) {
            console::warn(format!(
                "trainer.epochs={} ends the run after {} steps, before trainer.steps; raise it",
                trainer.epochs.unwrap_or_default(),
                self.order.steps
            ));
        }
        if !self.train.is_offline && rollout.n == 1 && self.recipe.advantage_needs(Needs::GROUPS) {
            console::warn("rollout.n=1 leaves the estimator no other response to compare with; raise it");
        }
        if self.others.critic.is_some() && settings.critic.warmup > self.order.steps {
            console::warn("critic.warmup outlasts the run, so the actor is never updated");
        }
    }

    fn warn_of_sizes(&self) -> Result<()> {
        let actor = Footprint::parameters(&self.job.actor.config)? as f64;
        let critic = self.others.critic.as_ref().map(|critic| Footprint::parameters(&critic.config)).transpose()?;
        let reward = self.rewards.learned().map(|learned| learned.config.parameters);
        for (what, key, size) in [("critic", "critic.path", critic), ("reward model", "reward.model.path", reward)] {
            let Some(ratio) = size.map(|size| size as f64 / actor) else { continue };
            let (factor, how, risk) = match ratio {
                ..1.0 => (ratio.recip(), "smaller", "the actor may learn to fool it"),
                _ => (ratio, "larger", "it takes most of the time, and may judge by what the actor cannot change"),
            };
            if factor > self.settings().guard.max_size_ratio {
                console::warn(format!(
                    "the {what} is of a very different size, {factor:.0} times {how} than the actor, so {risk}; \
                     consider another {key}"
                ));
            }
        }
        Ok(())
    }
}
