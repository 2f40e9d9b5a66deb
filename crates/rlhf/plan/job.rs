//! What every command does first: resolve the settings, find the model, and read its tokenizer.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use chrono::SubsecRound;
use rlhf_data::{Shape, Tokenizer, absolute, builtin, reads_clock};
use rlhf_dist::{Group, World};
use rlhf_host::Registry;
use rlhf_model::{Cluster, Config as ModelConfig, Hardware, MicroBatch, Model, ModelUse, StoredAdapter};
use rlhf_rollout::rewards::{Function, Rewards};
use rlhf_rollout::{Dataset, Preparer, Task, Use};
use rlhf_settings::{Config, Data, Inputs, Objective, Section, Settings, is_within};
use rlhf_track::console;
use serde_json::Value;

use super::adapter::{locate_with_adapter, raise_lora_rates, settle_adapter};
use super::device::{self, Opened};
use super::machines::{Machines, Strategies, start_cluster};
use super::options::{engine_config, sampling_options};
use super::pretrained::Pretrained;
use super::recipe::{Others, Recipe};
use super::self_check::KernelChecker;
use super::sizing::{Budget, Layout};
use crate::folder;
use crate::ranks::end_when_stuck;

const TIME: &str = "data.template_time";
const IF_STUCK: &str = "The job is ended, and resumes from its last checkpoint if it is started again. `rlhf doctor` \
                        checks the kernels and the collectives, and trainer.hang_timeout sets the time limit";

pub struct Job {
    pub config: Config,
    pub registry: Registry,
    pub actor: Pretrained,
    pub tokenizer: Arc<Tokenizer>,
    pub world: World,
    pub cluster: Arc<Cluster>,
    /// On a GPU.
    pub checker: Option<KernelChecker>,
    pub machines: Machines,
    pub strategies: Strategies,
    /// The shortest of the models' contexts, in tokens.
    pub context: usize,
    /// Started when the first data is read.
    pub task: Option<Arc<Task>>,
    /// The reward functions, likewise. What is wrong with them counts only if some row needs a score.
    pub functions: Option<Result<Vec<Function>>>,
}

impl Job {
    pub fn open(inputs: &Inputs, world: World) -> Result<Self> {
        let registry = Registry::discover()?;
        let mut config = resolve(inputs, &registry)?;
        let settings = &mut config.settings;
        end_when_stuck(world, settings.trainer.hang_timeout as u64, IF_STUCK)?;
        let name = settings
            .model
            .path
            .as_ref()
            .context("data is named but no model; set model.path to a folder or a hub name")?;
        let actor = Pretrained::locate(name)?;
        settings.model.path = Some(actor.name().into());
        let adapter = settings.model.lora_adapter.as_deref();
        let mut tokenizer = Tokenizer::load_adapted(actor.files.folder(), adapter, settings.data.chat_options())?;
        if matches!(settings.objective, Objective::Sft | Objective::Dpo | Objective::Distill) {
            tokenizer.stop_at_turn_end()?;
        }
        settings.data.chat_template = settings.data.chat_template.as_deref().map(absolute).transpose()?;
        tokenizer.require_room(actor.config.vocabulary, actor.name())?;
        if !tokenizer.has_template() {
            config.set_aside(&["data.template_args"], "there is no chat template");
        }
        let Opened { kernels, checker } = device::open(&mut config, world)?;
        let (cluster, machines, strategies) = start_cluster(world, kernels, &mut config, &registry, &actor.config)?;
        ensure!(
            !config.settings.model.int8 || !machines.hardware.is_gpu(),
            "model.int8 needs the CPU; leave it out, or set device=cpu"
        );
        stop_the_clock(&mut config, &mut tokenizer, world.all)?;
        let cluster = cluster.into();
        let tokenizer = tokenizer.into();
        let context = actor.config.context;
        Ok(Self {
            config,
            registry,
            actor,
            tokenizer,
            world,
            cluster,
            checker,
            machines,
            strategies,
            context,
            task: None,
            functions: None,
        })
    }

    pub fn data(&mut self, purpose: Use) -> Result<Dataset> {
        self.start_task()?;
        let keeps_columns = self.start_functions();
        let samples_responses = self.config.is_given("rollout.n") && self.config.settings.rollout.n > 1;
        let settings = &mut self.config.settings;
        let tokenizer = self.tokenizer.clone();
        // Neither sampling nor validation picks among its rows.
        let min_reward =
            settings.data.min_reward.filter(|_| purpose == Use::Training && settings.objective == Objective::Sft);
        let preparer = Preparer {
            data: Data { min_reward, ..settings.data.clone() },
            objective: settings.objective,
            max_length: settings.model.max_length,
            task: self.task.clone(),
            keeps_columns,
            samples_responses: samples_responses && settings.objective.shape() == Shape::Prompts,
            tokenizer,
            context: self.context,
            vocabulary: self.actor.config.vocabulary,
        };
        let (files, what, key, example) = match purpose {
            Use::Validation => (&mut settings.data.val_files, "validation", "val", builtin::ARITHMETIC_TEST),
            _ => (&mut settings.data.train_files, "training", "train", builtin::ARITHMETIC_TRAIN),
        };
        ensure!(!files.is_empty(), "there is no {what} data; set data.{key}_files to a file, or to {example}");
        // So that the stored settings repeat the run from any folder.
        files.iter_mut().try_for_each(|name| absolute(name).map(|absolute| *name = absolute))?;
        Dataset::load(preparer, purpose, settings.seed)
    }

    /// Starts the objective's plugins, and finds its other models.
    pub fn recipe(&mut self) -> Result<(Recipe, Others<Pretrained>)> {
        let recipe = Recipe::start(&mut self.config, &self.registry)?;
        let locate = |path: &mut Option<String>, is_teacher| self.actor.companion(path, &self.tokenizer, is_teacher);
        let others = recipe.others(&mut self.config.settings, locate)?;
        ensure!(
            others.critic.as_ref().is_none_or(|critic| critic.adapter.is_none()),
            "critic.path is an adapter; name a whole model, such as the `critic` or `model` folder of its run"
        );
        self.context = others.iter().map(|other| other.config.context).fold(self.context, usize::min);
        Ok((recipe, others))
    }

    /// On a GPU, checks the kernels that the actor and these `others` use, before memory is planned for them.
    pub fn check_kernels(&mut self, actor: ModelUse, others: &[(&ModelConfig, ModelUse)]) -> Result<()> {
        let Some(checker) = &mut self.checker else { return Ok(()) };
        checker.check([(&self.actor.config, actor)].into_iter().chain(others.iter().copied()))?;
        self.machines.hardware = Hardware::of(&*self.cluster.kernels);
        Ok(())
    }

    /// Has the actor load `model.lora_adapter`, if there is one.
    pub fn attach_adapter(&mut self) -> Result<()> {
        let Some(folder) = &self.config.settings.model.lora_adapter else { return Ok(()) };
        ensure!(
            folder.exists(),
            "the adapter {} does not exist; check model.lora_adapter (lora_adapter_path)",
            folder.display()
        );
        self.actor.adapter = Some(StoredAdapter::open(folder)?);
        Ok(())
    }

    pub fn announce_demo(&self) {
        if self.config.is_demo {
            console::note(
                "Neither a model nor data is named, so this is the demo: small sums, answered in a few tokens.",
            );
        }
    }

    /// The model, for a command that only samples. Reports the settings that it has no use for as not applying.
    pub fn load_for_sampling(&mut self, purpose: Use, data: &Dataset, rewards: &Rewards) -> Result<Model> {
        let (n, unused) = if purpose == Use::Validation {
            let sampling =
                ["rollout.n", "rollout.temperature", "rollout.top_k", "rollout.top_p", "rollout.recompute_log_probs"];
            self.config.set_aside(&sampling, "validation samples by the val.* settings");
            (
                self.config.settings.val.n,
                "data.train_files data.train_max_samples val.every val.before_train reward.failure_score",
            )
        } else {
            (self.config.settings.rollout.n, "val data.val_files data.val_max_samples rollout.recompute_log_probs")
        };
        let training = "reference teacher algorithm actor critic guard checkpoint trainer plugins model.lora_rank \
            model.lora_alpha model.lora_targets model.export_dtype data.batch_size rollout.dump_dir rollout.lag \
            data.min_reward data.filter_unusable_rows data.train_weights";
        let used =
            ["actor.max_tokens", "plugins.reward", "plugins.parallel", "trainer.memory_gb", "trainer.hang_timeout"];
        let is_used = |key: &str| used.contains(&key);
        let entries = self.config.settings.entries();
        let keys = entries.iter().map(|entry| entry.key.as_str());
        let keys = keys.filter(|key| !is_used(key) && training.split(' ').any(|section| is_within(key, section)));
        self.config.set_aside(&keys.chain(unused.split(' ')).collect::<Vec<_>>(), "this command only samples");
        self.announce_demo();
        console::note(format!("model: {}, on {}", self.actor.name(), device::describe(&*self.cluster.kernels)));
        self.task_notes().chain(rewards.describe()).chain(self.config.not_applying()).for_each(console::note);

        let reward = rewards.learned().and_then(|learned| learned.config.decoder());
        let others = Vec::from_iter(reward.map(|config| (config, ModelUse::default())));
        self.check_kernels(ModelUse { trains: false, samples: true }, &others)?;
        let sampler = engine_config(&self.config.settings, self.machines.hardware);
        let options = self.cluster.place(sampling_options(&self.config.settings));
        let mut budget = Budget::new(Layout { machines: self.machines, plan: self.cluster.ranks.plan }, false);
        let pass = MicroBatch { tokens: sampler.limits.tokens, longest: data.longest_sequence() };
        budget.add_model(&self.actor.config, &options, false, false, pass)?;
        rewards.learned().map_or(Ok(()), |it| budget.add_reward_model(&it.config, pass))?;
        budget.add_sampling(
            &self.actor.config,
            &options,
            &sampler,
            [data.longest_prompt(), data.chunk_size(), n],
            0,
        )?;
        budget.check(|_| Ok(Vec::new()))?;
        self.actor.load(options)
    }
}

pub fn resolve(inputs: &Inputs, registry: &Registry) -> Result<Config> {
    let is_stored = inputs.file.as_deref().and_then(folder::run_of).is_some();
    let mut config = Config::resolve(&Inputs { is_stored, ..inputs.clone() }, registry)?;
    settle_adapter(&mut config)?;
    raise_lora_rates(&mut config);
    Ok(config)
}

/// Gives templates one time, on every rank and however often the run is resumed, by making it one of its settings.
fn stop_the_clock(config: &mut Config, tokenizer: &mut Tokenizer, world: Group) -> Result<()> {
    let settings = &mut config.settings;
    let of_reward = |path: &String| {
        let (base, adapter) = locate_with_adapter(path)?;
        anyhow::Ok(reads_clock(base.folder())? || adapter.map_or(Ok(false), |adapter| reads_clock(&adapter.folder))?)
    };
    // What is wrong with a reward model is said when it is loaded.
    if !tokenizer.reads_clock()
        && !settings.reward.model.path.as_ref().is_some_and(|path| of_reward(path).unwrap_or(false))
    {
        config.set_aside(&[TIME], "no chat template reads the clock");
        return Ok(());
    }
    let now = || chrono::Local::now().naive_local().trunc_subsecs(0);
    let time = world.lead(|| Ok(earlier_time(settings).unwrap_or_else(|| format!("{:?}", now()).into())))?;
    if settings.data.template_time.is_none() {
        settings.set(TIME, &time)?;
    }
    tokenizer.set_clock(settings.data.template_time.unwrap_or_else(now));
    Ok(())
}

/// That of the run which this one goes on from: null if it has none. Resuming says what is wrong with these files.
fn earlier_time(settings: &Settings) -> Option<Value> {
    let own = folder::named(settings).map(|run| run.join(folder::MANIFEST));
    let branched = settings.checkpoint.resume_from.as_ref().map(|checkpoint| checkpoint.join("state.json"));
    let read = |path| serde_json::from_slice::<Value>(&std::fs::read(path).ok()?).ok();
    let earlier = own.into_iter().chain(branched).filter_map(read).map(|run| run["identity"]["settings"][TIME].clone());
    earlier.reduce(|own, branched| if own.is_null() { branched } else { own })
}
