//! Everything that is settled before training: the data, the plugins, which models are needed, and whether they fit.

pub mod adapter;
mod announce;
mod build;
pub mod described;
pub mod device;
mod identity;
pub mod job;
pub mod limits;
pub mod machines;
mod models;
pub mod options;
pub mod plugins;
pub mod pretrained;
pub mod recipe;
pub mod recommend;
mod rewards;
pub mod self_check;
pub mod sizing;
mod task;
mod unused;

use anyhow::{Result, bail, ensure};
use rlhf_core::Needs;
use rlhf_dist::World;
use rlhf_host::{Instance, suggestion};
use rlhf_rollout::rewards::Rewards;
use rlhf_rollout::{Dataset, Order, Use};
use rlhf_settings::{BypassLoss, Config, Importance, Inputs, Learning, Settings};
use rlhf_track::Service;
use rlhf_train::correction::Correction;

use self::job::Job;
use self::pretrained::Pretrained;
use self::recipe::{Others, Recipe};
use crate::folder;

const MOST_LAG: usize = 64;

pub struct Plan {
    pub job: Job,
    pub recipe: Recipe,
    pub rewards: Rewards,
    pub correction: Option<Correction>,
    pub train: Dataset,
    /// `None` if the run never validates.
    pub val: Option<Dataset>,
    pub order: Order,
    pub others: Others<Pretrained>,
    pub services: Vec<Service>,
}

impl Plan {
    pub fn new(inputs: &Inputs, world: World) -> Result<Self> {
        let mut job = Job::open(inputs, world)?;
        let services = services(&mut job.config)?;
        let (mut recipe, others) = job.recipe()?;

        let train = job.data(Use::Training)?;
        let Settings { val, data, .. } = &job.config.settings;
        let validates = val.only || !data.val_files.is_empty();
        let val = validates.then(|| job.data(Use::Validation)).transpose()?;
        let all: Vec<&Dataset> = [&train].into_iter().chain(&val).collect();
        let mut rewards = Rewards::new(world.all);
        if let Recipe::Ppo { shapers, .. } = &mut recipe {
            rewards = job.rewards(&all)?;
            rewards.shapers = std::mem::take(shapers);
        } else {
            job.config.settings.algorithm = Default::default();
        }
        let settings = &job.config.settings;
        check_lengths(settings, &train, val.as_ref())?;
        let uses_groups = recipe.advantage_needs(Needs::GROUPS) || settings.algorithm.filter_groups.enable;
        let order = Order::new(&train, train.is_offline && uses_groups, settings)?;
        for function in rewards.functions() {
            function.total_steps = order.steps;
            function.steps_per_epoch = order.steps_per_epoch();
        }

        let mut plan = Self { job, recipe, rewards, correction: None, train, val, order, others, services };
        plan.settle_correction()?;
        plan.check_settings()?;
        plan.check_kernels()?;
        plan.settle_sizes()?;
        plan.check_algorithm()?;
        plan.set_aside_unused();
        plan.check_ranks_agree()?;
        Ok(plan)
    }

    pub fn settings(&self) -> &Settings {
        &self.job.config.settings
    }

    /// With the names of their slots.
    fn plugins(&mut self) -> impl Iterator<Item = (&'static str, &mut Instance)> {
        self.rewards.plugins().chain(self.recipe.plugins())
    }

    fn settle_correction(&mut self) -> Result<()> {
        let Recipe::Ppo { .. } = self.recipe else { return Ok(()) };
        let config = &mut self.job.config;
        let has_log_probs = self.train.rows_with_log_probs() > 0;
        let algorithm = &config.settings.algorithm;
        if self.train.is_offline && !has_log_probs {
            ensure!(
                algorithm.rejection.is_empty() && !algorithm.bypass,
                "algorithm.rejection and algorithm.bypass need `rollout_log_probs`, and the rows have none; leave them \
                 out"
            );
            config.set_aside(&["algorithm.importance"], "the rows have no `rollout_log_probs`");
            config.settings.algorithm.importance = Importance::Off;
        } else if algorithm.bypass && algorithm.bypass_loss == BypassLoss::PpoClip {
            config.set_aside(&["algorithm.importance"], "in bypass mode the ratio itself is against the sampler");
            config.settings.algorithm.importance = Importance::Off;
        }
        let Settings { algorithm, rollout, .. } = &mut config.settings;
        if algorithm.importance == Importance::Auto {
            let is_stale = has_log_probs || (rollout.lag > 0 && !self.train.is_offline);
            algorithm.importance = if is_stale { Importance::Token } else { Importance::Off };
        }
        let corrects = algorithm.importance != Importance::Off || !algorithm.rejection.is_empty() || algorithm.bypass;
        let compares = !self.train.is_offline && rollout.recompute_log_probs;
        self.correction = (corrects || compares).then(|| Correction::new(algorithm)).transpose()?;
        Ok(())
    }

    fn learners<'a>(&self, settings: &'a Settings) -> impl Iterator<Item = (&'static str, &'a Learning)> + use<'a> {
        let critic = self.others.critic.is_some().then_some(("critic", &settings.critic.learning));
        [("actor", &settings.actor.learning)].into_iter().chain(critic)
    }

    fn check_settings(&self) -> Result<()> {
        let Settings { data, rollout, model, val, checkpoint, .. } = self.settings();
        ensure!(
            rollout.temperature as f32 >= 1e-3,
            "rollout.temperature={} cannot be trained on; it must be at least 0.001",
            rollout.temperature
        );
        ensure!(
            rollout.lag <= MOST_LAG,
            "rollout.lag={} is more than the limit of {MOST_LAG} steps; lower it",
            rollout.lag
        );
        ensure!(
            model.lora_rank == 0 || !model.lora_targets.is_empty(),
            "model.lora_targets is empty; name modules, or all-linear"
        );
        ensure!(
            !model.int8 || model.lora_rank > 0,
            "model.int8 is for a frozen base; set model.lora_rank, or leave it out"
        );
        for (name, learning) in self.learners(self.settings()) {
            let mini = learning.mini_batch_size;
            let whole = data.batch_size;
            ensure!(
                mini <= whole,
                "{name}.mini_batch_size (ppo_mini_batch_size) is {mini}, more than the batch of {whole}; lower it"
            );
        }
        ensure!(
            checkpoint.best.is_none() || (self.val.is_some() && val.every.is_some()),
            "checkpoint.best needs validation during the run; set data.val_files and val.every"
        );
        let dumps = [&rollout.dump_dir, &val.dump_dir].map(|dump| dump.as_deref().map(folder::resolved));
        ensure!(
            self.val.is_none() || dumps[0].is_none() || dumps[0] != dumps[1],
            "rollout.dump_dir and val.dump_dir are one folder, where each would write over the other's STEP.jsonl; \
             name two"
        );
        let is_ppo = matches!(self.recipe, Recipe::Ppo { .. });
        for source in self.train.sources().iter().filter(|_| is_ppo && self.train.rows_with_log_probs() > 0) {
            if let Some(sampled) =
                source.provenance.as_ref().map(|p| p.temperature).filter(|&t| t > 0.0 && t != rollout.temperature)
            {
                bail!(
                    "{} was sampled at temperature {sampled}, so its log-probabilities do not hold at {}; set \
                     rollout.temperature={sampled}",
                    source.name,
                    rollout.temperature
                );
            }
        }
        Ok(())
    }

    /// Each rank reads the data for itself, perhaps from its own disk.
    fn check_ranks_agree(&self) -> Result<()> {
        let hashes = self.job.world.all.exchange(
            [Some(&self.train), self.val.as_ref()].map(|data| data.map(|data| data.fingerprint().to_owned())),
        )?;
        match hashes.iter().position(|other| *other != hashes[0]) {
            Some(rank) => bail!("rank {rank} read other rows than rank 0 did; give every host the same data files"),
            None => Ok(()),
        }
    }

    fn check_algorithm(&self) -> Result<()> {
        let Recipe::Ppo { algorithm, .. } = &self.recipe else { return Ok(()) };
        let estimator = &algorithm.advantage.descriptor().name;
        let settings = self.settings();
        ensure!(
            !self.train.is_offline || !algorithm.advantage_needs(Needs::BASELINES),
            "the estimator `{estimator}` samples a greedy baseline, so it cannot train on stored trajectories; choose \
             another"
        );
        ensure!(
            self.job.config.wants_critic().is_none_or(|wanted| wanted == self.others.critic.is_some()),
            "critic.enable disagrees with the estimator `{estimator}`, which alone decides whether there is a critic; \
             leave it out"
        );
        ensure!(
            self.train.is_offline || !settings.algorithm.filter_groups.enable || settings.rollout.n > 1,
            "algorithm.filter_groups compares the responses to a prompt, and rollout.n is 1; raise it"
        );
        Ok(())
    }
}

fn check_lengths(settings: &Settings, train: &Dataset, val: Option<&Dataset>) -> Result<()> {
    if train.is_offline {
        limits::check_responses("a step", settings.data.batch_size, 1, "data.batch_size")?;
    } else {
        limits::check_responses(
            "a step",
            settings.data.batch_size,
            settings.rollout.n,
            "rollout.n or data.batch_size",
        )?;
        limits::check_room(train, settings)?;
    }
    val.filter(|val| !val.is_offline).map_or(Ok(()), |val| limits::check_validation(val, settings))
}

/// The trackers that `trainer.logger` names.
fn services(config: &mut Config) -> Result<Vec<Service>> {
    const OURS: [&str; 4] = ["console", "wandb", "tensorboard", "swanlab"];
    let mut services = Vec::new();
    for name in config.settings.trainer.logger.clone() {
        match &*name.to_lowercase() {
            "wandb" | "tracking" => services.push(Service::Wandb),
            "tensorboard" => services.push(Service::TensorBoard),
            "swanlab" => services.push(Service::SwanLab),
            // verl's `file` is what metrics.jsonl always is.
            "console" | "file" => {}
            "mlflow" | "clearml" | "trackio" | "vemlp_wandb" => {
                config.report("rlhf has no such tracker", &format!("trainer.logger={name}"))
            }
            _ => {
                bail!("trainer.logger names `{name}`, which is none of {}{}", OURS.join(", "), suggestion(&name, OURS))
            }
        }
    }
    Ok(services)
}
