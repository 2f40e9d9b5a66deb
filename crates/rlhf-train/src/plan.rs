//! Everything that is settled before training: the data, the plugins, which models are needed, and whether they fit.

use anyhow::{Result, bail, ensure};
use rlhf_core::Needs;
use rlhf_data::Tokenizer;
use rlhf_host::Instance;
use rlhf_model::{Head, Lora, Model, Options, Training, instruction_set};
use rlhf_track::console;

use crate::dataset::{Example, Use};
use crate::folder;
use crate::job::{Checkpoint, Job};
use crate::memory::{Budget, GB, default_token_budget};
use crate::order::Order;
use crate::plugins::{self, Algorithm};
use crate::policy::{Responder, limits};
use crate::rewards::Rewards;
use crate::settings::{Aggregation, Config, Importance, Inputs, Learning, Schedule, Section, Settings};

pub struct Plan {
    pub job: Job,
    pub algorithm: Algorithm,
    pub rewards: Rewards,
    pub train: Vec<Example>,
    /// Empty if the run never validates.
    pub val: Vec<Example>,
    pub order: Order,
    critic: Option<Checkpoint>,
    reference: Option<Checkpoint>,
}

pub struct Models {
    pub actor: Model,
    pub critic: Option<Model>,
    pub reference: Option<Model>,
}

impl Plan {
    pub fn new(inputs: &Inputs) -> Result<Self> {
        let mut job = Job::open(inputs)?;
        let algorithm = Algorithm::start(&mut job.config, &job.registry)?;
        let train = job.training_data(Use::Training)?;
        let validates = job.config.settings.val.before_train || job.config.settings.val.every.is_some();
        let val = if validates { job.validation_data()? } else { Vec::new() };
        let rewards = Rewards::start(&mut job.config, &job.registry, train.iter().chain(&val))?;
        let offline = train[0].stored.is_some();
        let order = Order::new(&train, offline && algorithm.advantage_needs(Needs::GROUPS), &job.config.settings)?;

        let Settings { critic, reference, .. } = &mut job.config.settings;
        let locate = |is_needed: bool, path: &mut Option<String>| {
            is_needed.then(|| locate_companion(path, &job.actor, &job.tokenizer)).transpose()
        };
        let critic = locate(algorithm.advantage_needs(Needs::VALUES), &mut critic.path)?;
        let reference = locate(algorithm.needs_reference(), &mut reference.path)?;

        let mut plan = Self { job, algorithm, rewards, train, val, order, critic, reference };
        plan.settle_defaults()?;
        plan.check()?;
        plan.set_aside_unused();
        Ok(plan)
    }

    pub fn settings(&self) -> &Settings {
        &self.job.config.settings
    }

    pub fn is_offline(&self) -> bool {
        self.train[0].stored.is_some()
    }

    fn rows_with_log_probs(&self) -> impl Iterator<Item = &Example> {
        self.train
            .iter()
            .filter(|example| example.stored.as_ref().is_some_and(|stored| stored.rollout_log_probs.is_some()))
    }

    /// Defaults that depend on the data or the machine. They are stored with the run.
    fn settle_defaults(&mut self) -> Result<()> {
        let earlier = folder::named(self.settings()).map(|path| folder::earlier_run(&path)).transpose()?.flatten();
        let budget = earlier.and_then(|earlier| earlier.actor.learning.max_tokens).unwrap_or_else(default_token_budget);
        let has_log_probs = self.rows_with_log_probs().next().is_some();
        if self.is_offline() && !has_log_probs {
            self.job.config.set_aside(&["algorithm.importance"], "the rows have no `rollout_log_probs`");
            self.job.config.settings.algorithm.importance = Importance::Off;
        }
        let Settings { actor, critic, algorithm, .. } = &mut self.job.config.settings;
        actor.learning.max_tokens.get_or_insert(budget);
        critic.learning.max_tokens.get_or_insert(budget);
        if algorithm.importance == Importance::Auto {
            algorithm.importance = if has_log_probs { Importance::Token } else { Importance::Off };
        }
        Ok(())
    }

    fn learners<'a>(&self, settings: &'a Settings) -> impl Iterator<Item = (&'static str, &'a Learning)> + use<'a> {
        let critic = self.critic.is_some().then_some(("critic", &settings.critic.learning));
        [("actor", &settings.actor.learning)].into_iter().chain(critic)
    }

    fn check(&self) -> Result<()> {
        let Settings { data, rollout, model, .. } = self.settings();
        ensure!(
            rollout.temperature as f32 >= 1e-3,
            "rollout.temperature={} cannot be trained on; it must be at least 0.001",
            rollout.temperature
        );
        ensure!(
            model.lora_rank == 0 || !model.lora_targets.is_empty(),
            "model.lora_targets is empty; name modules, or all-linear"
        );
        for (name, learning) in self.learners(self.settings()) {
            let (mini, whole) = (learning.mini_batch_size, data.batch_size);
            ensure!(
                mini <= whole,
                "{name}.mini_batch_size (ppo_mini_batch_size) is {mini}, more than the batch of {whole}; lower it"
            );
        }
        if self.is_offline() && self.algorithm.advantage_needs(Needs::BASELINES) {
            let name = &self.algorithm.advantage.descriptor().name;
            bail!(
                "the estimator `{name}` samples a greedy baseline, so it cannot train on stored trajectories; choose another"
            );
        }
        for source in self.rows_with_log_probs().map(|example| &example.row.origin.source) {
            if let Some(sampled) =
                source.provenance.as_ref().map(|p| p.temperature).filter(|&t| t != rollout.temperature)
            {
                bail!(
                    "{} was sampled at temperature {sampled}, so its log-probabilities do not hold at {}; set \
                     rollout.temperature={sampled}",
                    source.name,
                    rollout.temperature
                );
            }
        }
        let length = self.longest_sequence(self.settings());
        for other in self.critic.iter().chain(&self.reference) {
            ensure!(
                length <= other.config.context,
                "a sequence may have {length} tokens, more than the context of {}; lower the length limits",
                other.name
            );
        }
        Ok(())
    }

    fn set_aside_unused(&mut self) {
        let (settings, offline) = (self.settings().clone(), self.is_offline());
        let learners: Vec<_> = self.learners(&settings).collect();
        let config: &mut Config = &mut self.job.config;
        let mut unless = |applies: bool, keys: &[&str], reason: &str| {
            if !applies {
                config.set_aside(keys, reason);
            }
        };
        let estimator = &self.algorithm.advantage.descriptor().name;
        unless(self.critic.is_some(), &["critic"], &format!("`{estimator}` uses no critic"));
        unless(self.reference.is_some(), &["reference"], "no KL term is on");
        unless(
            !self.val.is_empty(),
            &["val", "data.val_files", "data.val_max_samples"],
            "nothing is validated (see data.val_files and val.every)",
        );
        unless(
            !offline,
            &["rollout.n", "rollout.top_k", "rollout.top_p", "rollout.recompute_log_probs"],
            "the responses are stored, not sampled",
        );
        let sampler = ["rollout.ignore_eos", "rollout.max_sequences", "rollout.cache_gb"];
        unless(!offline || !self.val.is_empty(), &sampler, "the responses are stored, not sampled");
        unless(settings.val.temperature > 0.0, &["val.top_k", "val.top_p"], "validation is greedy (val.temperature=0)");
        unless(
            settings.model.lora_rank > 0,
            &["model.lora_alpha", "model.lora_targets"],
            "there is no LoRA (model.lora_rank=0)",
        );
        unless(
            settings.algorithm.importance != Importance::Off,
            &["algorithm.importance_threshold"],
            "there are no importance weights",
        );
        unless(!settings.data.filter_overlong_prompts, &["data.truncation"], "overlong prompts are dropped");
        unless(settings.trainer.out.is_none(), &["trainer.project", "trainer.experiment"], "the run's folder is named");
        for (name, learning) in learners {
            let mut unless = |applies: bool, keys: &[&str], reason: &str| {
                keys.iter().for_each(|key| unless(applies, &[&format!("{name}.{key}")], reason));
            };
            unless(
                learning.lr_schedule == Schedule::Cosine,
                &["min_lr_ratio", "lr_cycles", "lr_from_step_zero"],
                "the schedule is constant",
            );
            unless(learning.lr_warmup_steps.is_none(), &["lr_warmup_ratio"], "the warm-up is given in steps");
            let is_scaled = learning.loss_agg_mode == Aggregation::SeqMeanTokenSumNorm;
            unless(is_scaled, &["loss_scale_factor"], "the aggregation is not seq-mean-token-sum-norm");
        }
    }

    /// Each plugin with the name of its slot.
    pub fn plugins(&self) -> impl Iterator<Item = (&'static str, &Instance)> {
        self.rewards.instances.iter().map(|reward| ("reward", reward)).chain(self.algorithm.instances())
    }

    /// Says what will be done, and what was given but plays no part.
    pub fn announce(&self) -> Result<()> {
        let settings = self.settings();
        let Settings { data, rollout, trainer, .. } = settings;
        self.job.announce_demo();
        let (threads, memory) = (rayon::current_num_threads(), self.budget(settings)?.peak() as f64 / GB);
        console::note(format!(
            "model: {}, on {threads} threads with {}, in about {memory:.1} GB",
            self.job.actor.name,
            instruction_set()
        ));
        let (unit, responses) = if self.is_offline() {
            ("stored trajectories", String::new())
        } else {
            ("prompts", format!(" × {} = {} responses", rollout.n, data.batch_size * rollout.n))
        };
        console::note(format!("data: {} {unit}, and {} prompts for validation", self.train.len(), self.val.len()));
        let updates = self.learners(settings).map(|(name, learning)| {
            let count = data.batch_size.div_ceil(learning.mini_batch_size) * learning.epochs;
            format!("{count} {name} update{} of {} {unit}", if count == 1 { "" } else { "s" }, learning.mini_batch_size)
        });
        let updates = updates.collect::<Vec<_>>().join(" and ");
        console::note(format!(
            "steps: {}, each of {} {unit}{responses}, with {updates}",
            self.order.steps, data.batch_size
        ));
        self.plugins().for_each(|(slot, instance)| console::note(plugins::describe(slot, instance)));
        self.job.config.not_applying().for_each(console::note);

        let without_log_probs = self.train.len() - self.rows_with_log_probs().count();
        if self.is_offline() && without_log_probs > 0 {
            console::note(format!(
                "{without_log_probs} rows have no `rollout_log_probs`, so the policy at the start of each step stands in for the one that wrote them"
            ));
        }
        if trainer.steps.is_some_and(|steps| steps > self.order.steps) {
            console::warn(format!(
                "trainer.epochs={} ends the run after {} steps, before trainer.steps; raise it",
                trainer.epochs, self.order.steps
            ));
        }
        if !self.is_offline() && rollout.n == 1 && self.algorithm.advantage_needs(Needs::GROUPS) {
            console::warn("rollout.n=1 leaves the estimator no other response to compare with; raise it");
        }
        if self.critic.is_some() && settings.critic.warmup > self.order.steps {
            console::warn("critic.warmup outlasts the run, so the actor is never updated");
        }
        Ok(())
    }

    fn longest_sequence(&self, settings: &Settings) -> usize {
        let response =
            |example: &Example| example.stored.as_ref().map_or(settings.data.max_response_length, |r| r.tokens.len());
        self.train.iter().map(|example| example.prompt.len() + response(example)).max().unwrap_or(0)
    }

    /// Whether a model's frozen weights are the actor's.
    fn shares_base(&self, other: &Checkpoint, settings: &Settings) -> bool {
        settings.model.lora_rank > 0 && other.name == self.job.actor.name
    }

    fn budget(&self, settings: &Settings) -> Result<Budget> {
        let (mut budget, longest) = (Budget::new(settings), self.longest_sequence(settings));
        let n = if self.is_offline() { 1 } else { settings.rollout.n };
        let tokens = |learning: &Learning| {
            let limits = limits(learning, settings);
            limits.tokens.min(longest.saturating_mul(limits.sequences.min(learning.mini_batch_size * n))).max(longest)
        };
        let (actor, critic, config) = (&settings.actor.learning, &settings.critic.learning, &self.job.actor.config);
        budget.add_model(config, &options(Head::Language, actor, settings), false, tokens(actor))?;
        if let Some(model) = &self.critic {
            budget.add_model(
                &model.config,
                &options(Head::Value, critic, settings),
                self.shares_base(model, settings),
                tokens(critic),
            )?;
        }
        if let Some(model) = &self.reference {
            let options = Options::new(Head::Language, Training::Frozen);
            budget.add_model(&model.config, &options, self.shares_base(model, settings), tokens(actor))?;
        }
        if !self.is_offline() {
            budget.add_sampling(
                config,
                &Responder::for_training(settings, &self.job.tokenizer),
                &self.train,
                settings.data.batch_size,
            )?;
        }
        budget.add_sampling(
            config,
            &Responder::for_validation(settings, &self.job.tokenizer),
            &self.val,
            self.val.len(),
        )?;
        Ok(budget)
    }

    pub fn check_memory(&self) -> Result<()> {
        let recompute = "actor.recompute=true critic.recompute=true";
        let small = format!("{recompute} actor.max_tokens=256 critic.max_tokens=256 rollout.max_sequences=8");
        let lora = "model.lora_rank=16";
        let candidates = [
            recompute,
            "rollout.max_sequences=8",
            &small,
            lora,
            &format!("{lora} {recompute}"),
            &format!("{lora} {small}"),
        ];
        self.budget(self.settings())?.check(|limit| {
            let mut remedies = Vec::new();
            for candidate in candidates {
                let (mut settings, mut changes) = (self.settings().clone(), candidate.split(' ').collect::<Vec<_>>());
                changes.retain(|change| self.critic.is_some() || !change.starts_with("critic."));
                for (key, value) in changes.iter().filter_map(|change| change.split_once('=')) {
                    settings.set(key, &value.into())?;
                }
                let peak = self.budget(&settings)?.peak();
                remedies.extend((peak <= limit).then(|| format!("{} ({:.1} GB)", changes.join(" "), peak as f64 / GB)));
            }
            Ok(remedies)
        })
    }

    pub fn load_models(&self) -> Result<Models> {
        let settings = self.settings();
        let actor = self.job.actor.load(options(Head::Language, &settings.actor.learning, settings))?;
        let load = |checkpoint: &Option<Checkpoint>, options: Options<'static>| {
            let load = |checkpoint: &Checkpoint| {
                checkpoint.load(Options { share: self.shares_base(checkpoint, settings).then_some(&actor), ..options })
            };
            checkpoint.as_ref().map(load).transpose()
        };
        let critic = load(&self.critic, options(Head::Value, &settings.critic.learning, settings))?;
        let reference = load(&self.reference, Options::new(Head::Language, Training::Frozen))?;
        Ok(Models { actor, critic, reference })
    }
}

fn options(head: Head, learning: &Learning, settings: &Settings) -> Options<'static> {
    let model = &settings.model;
    let training = match model.lora_rank {
        0 => Training::Full,
        rank => Training::Lora(Lora {
            rank,
            alpha: model.lora_alpha,
            targets: model.lora_targets.clone(),
            seed: settings.seed,
        }),
    };
    Options { recompute: learning.recompute, ..Options::new(head, training) }
}

/// The critic's or the reference's model. It is given the actor's token ids, so it must mean the same by them.
fn locate_companion(path: &mut Option<String>, actor: &Checkpoint, tokenizer: &Tokenizer) -> Result<Checkpoint> {
    let Some(path) = path else { return Ok(actor.clone()) };
    let model = Checkpoint::locate(path)?;
    let advice = "choose a model with the actor's tokenizer";
    ensure!(tokenizer.agrees_with(model.folder())?, "{path} gives tokens other ids than {} does; {advice}", actor.name);
    let (rows, needed) = (model.config.vocabulary, actor.config.vocabulary);
    ensure!(
        rows >= needed,
        "{path} has a vocabulary of {rows}, and the actor can produce ids up to {needed}; {advice}"
    );
    path.clone_from(&model.name);
    Ok(model)
}
