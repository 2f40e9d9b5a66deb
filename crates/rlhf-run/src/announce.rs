//! The lines that a job prints at its start: what it will do, and what it was given but does not use.

use anyhow::Result;
use rlhf_core::Needs;
use rlhf_data::RowKind;
use rlhf_model::Footprint;
use rlhf_rewards::Rewards;
use rlhf_rollout::Dataset;
use rlhf_settings::{Objective, Schedule};
use rlhf_track::console;
use rlhf_track::statistics::GB;

use crate::job::{Job, SamplingJob, TrainingJob};
use crate::options::lora_rank;
use crate::spec::{Role, RunSpec};
use crate::{device, estimate, plugins};

impl Job {
    /// Announces a command that only runs the model.
    pub fn announce(&self) {
        console::note(self.model_line());
        self.settings.not_applying().for_each(console::note);
    }

    fn model_line(&self) -> String {
        format!("model: {}, on {}", self.actor.name(), device::describe(&*self.cluster.kernels))
    }

    fn announce_demo(&self) {
        if self.settings.is_demo() {
            console::note(
                "Neither a model nor data is named, so this is the demo: small sums, answered in a few tokens.",
            );
        }
    }

    fn announce_scoring(&self, rewards: &Rewards) {
        if let Some(task) = &self.task {
            task.notes.iter().for_each(console::note);
        }
        rewards.describe().into_iter().for_each(console::note);
        self.settings.not_applying().for_each(console::note);
    }
}

impl SamplingJob {
    pub fn announce(&self) {
        self.job.announce_demo();
        console::note(self.job.model_line());
        self.job.announce_scoring(&self.rewards);
    }
}

impl TrainingJob {
    pub fn announce(&mut self) -> Result<()> {
        self.job.announce_demo();
        let peak_gb = estimate::memory(&self.spec)?.peak() as f64 / GB;
        console::note(format!("{}, in about {peak_gb:.1} GB", self.job.model_line()));
        for (role, _) in self.spec.learners() {
            console::note(learner_line(&self.spec, role));
        }
        self.announce_adapters();
        console::note(estimate::describe_sizes(&self.spec)?);
        if self.spec.layout.topology.world_size > 1 {
            console::note(self.spec.layout.describe(&self.spec.models.actor));
            for strategy in self.job.strategies.lock().iter() {
                console::note(plugins::describe("parallel", strategy));
            }
        }
        self.announce_data();
        for (slot, instance) in self.plugins() {
            console::note(plugins::describe(slot, instance));
        }
        self.job.announce_scoring(&self.rewards);
        self.warn_of_settings();
        self.warn_of_model_sizes()
    }

    fn announce_adapters(&self) {
        let settings = &self.spec.settings;
        if let Some(adapter) = &self.job.actor.adapter {
            console::note(format!("adapter: the actor goes on from {}", adapter.folder.display()));
        }
        let rank = settings.model.lora_rank;
        if self.auxiliary.critic.is_some() && rank > 0 && settings.critic.lora_rank.is_none() {
            console::note(format!(
                "LoRA: the actor's lora_rank={rank} covers the critic too, unlike in verl; critic.lora_rank=0 trains \
                 all of it"
            ));
        }
    }

    fn announce_data(&self) {
        let settings = &self.spec.settings;
        let row_name = |data: &Dataset| match settings.objective.shape() {
            RowKind::Pairs => "pairs",
            RowKind::Demonstrations => "demonstrations",
            RowKind::Prompts if data.is_offline => "stored trajectories",
            RowKind::Prompts => "prompts",
        };
        let rows = row_name(&self.train);
        let held_out = self.val.as_ref().map_or("0 prompts".into(), |val| format!("{} {}", val.count(), row_name(val)));
        let count = if self.train.is_endless() { "endless".into() } else { self.train.count().to_string() };
        console::note(format!("data: {count} {rows}, and {held_out} for validation"));

        let batch_size = settings.data.batch_size;
        let mut batch = format!("{batch_size} {rows}");
        if !self.train.is_offline {
            batch += &format!(" × {} = {} responses", settings.rollout.n, batch_size * settings.rollout.n);
        }
        let mut updates = Vec::new();
        for (role, learning) in self.spec.learners() {
            let count = batch_size.div_ceil(learning.mini_batch_size) * learning.epochs;
            let plural = if count == 1 { "" } else { "s" };
            updates.push(format!("{count} {} update{plural} of {} {rows}", role.name(), learning.mini_batch_size));
        }
        console::note(format!("steps: {}, each of {batch}, with {}", self.order.steps, updates.join(" and ")));
    }

    fn warn_of_settings(&self) {
        let settings = &self.spec.settings;
        let total_steps = self.order.steps;
        if settings.objective == Objective::Dpo && self.train.rows_with_margins() > 0 {
            console::note(
                "the rows' `margin` is given to the loss, but of the built-in losses only `rlhf reward`'s uses it",
            );
        }
        let without_log_probs = self.train.count() - self.train.rows_with_log_probs();
        if settings.objective == Objective::Ppo && self.train.is_offline && without_log_probs > 0 {
            console::note(format!(
                "{without_log_probs} rows have no `rollout_log_probs`, so the policy at the start of each step stands \
                 in for the one that wrote them"
            ));
        }
        if settings.trainer.steps.is_some_and(|steps| steps > total_steps) {
            console::warn(format!(
                "trainer.epochs={} ends the run after {total_steps} steps, before trainer.steps; raise it",
                settings.trainer.epochs.unwrap_or_default(),
            ));
        }
        if !self.train.is_offline && settings.rollout.n == 1 && self.plugins.estimator_needs(Needs::GROUPS) {
            console::warn("rollout.n=1 leaves the estimator no other response to compare with; raise it");
        }
        if self.auxiliary.critic.is_some() && settings.critic.warmup > total_steps {
            console::warn("critic.warmup outlasts the run, so the actor is never updated");
        }
    }

    fn warn_of_model_sizes(&self) -> Result<()> {
        let models = &self.spec.models;
        let actor = Footprint::parameters(&models.actor)? as f64;
        let critic =
            models.auxiliary.critic.as_ref().map(|critic| Footprint::parameters(&critic.config)).transpose()?;
        let reward = models.reward.as_ref().map(|reward| reward.parameters);
        for (name, key, parameters) in
            [("critic", "critic.path", critic), ("reward model", "reward.model.path", reward)]
        {
            let Some(parameters) = parameters else { continue };
            let ratio = parameters as f64 / actor;
            let factor = ratio.max(ratio.recip());
            if factor <= self.spec.settings.guard.max_size_ratio {
                continue;
            }
            let comparison = if ratio < 1.0 {
                "smaller than the actor, so the actor may learn to fool it"
            } else {
                "larger than the actor, so it takes most of the time, and may judge by what the actor cannot change"
            };
            console::warn(format!(
                "the {name} is of a very different size, {factor:.0} times {comparison}; consider another {key}"
            ));
        }
        Ok(())
    }
}

/// Returns the line that gives a trained model's learning rate, and which of its weights are trained.
fn learner_line(spec: &RunSpec, role: Role) -> String {
    let model = &spec.settings.model;
    let learning = role.learning(&spec.settings);
    let schedule = match learning.lr_schedule {
        Schedule::Constant => "constant",
        Schedule::Cosine => "cosine",
    };
    let has_warmup = learning.lr_warmup_steps.is_some() || learning.lr_warmup_ratio > 0.0;
    let warmup = if has_warmup { ", after a warm-up" } else { "" };
    let weights = match lora_rank(role, &spec.settings) {
        0 => "no LoRA, so all weights are trained".into(),
        rank => format!("LoRA of rank {rank} and alpha {} on {}", model.lora_alpha, model.lora_targets.join(",")),
    };
    format!("{}: learning rate {:e} ({schedule}{warmup}); {weights}", role.name(), learning.lr)
}
