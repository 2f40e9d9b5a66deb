//! Resolves a command: from the settings as given, the model's config and the data, to a job whose settings are final.
//! This is the only code that edits settings.
//!
//! The entry points are [`training`], [`rollout`], [`evaluation`], [`serving`] and, for `rlhf plan`, [`PlannedRun`].

mod adapter;
mod checks;
mod correction;
mod inference;
mod limits;
mod models;
mod parallel;
mod planned;
mod plugins;
mod recommend;
mod rewards;
mod sizes;
mod task;
mod template_time;
mod training;

use std::sync::Arc;

use anyhow::{Result, ensure};
use rlhf_core::Sharded;
use rlhf_data::{RowKind, Tokenizer, absolute_name, builtin};
use rlhf_dist::World;
use rlhf_host::Registry;
use rlhf_model::{Cluster, Hardware, ModelConfig, ModelUse, Ranks};
use rlhf_rewards::PythonReward;
use rlhf_rollout::{DataPurpose, Dataset, Preprocessor, Task};
use rlhf_settings::{Command, Data, DraftSettings, Inputs, Objective, ResolvedSettings, RunFacts, Settings};

pub use self::inference::{EvalJob, evaluation, rollout, serving};
pub use self::planned::PlannedRun;
pub use self::recommend::Recommendation;
pub use self::training::training;
use crate::job::Job;
use crate::layout::Layout;
use crate::pretrained::Pretrained;
use crate::self_check::KernelChecker;
use crate::stopping::end_when_stuck;
use crate::strategies::Strategies;
use crate::{device, folder};

const IF_STUCK: &str = "The job is ended, and resumes from its last checkpoint if it is started again. `rlhf doctor` \
                        checks the kernels and the collectives, and trainer.hang_timeout sets the time limit";

/// Reads the settings, and fills in the defaults that depend on LoRA. It opens no model and no data.
pub fn read_settings(inputs: &Inputs, registry: &Registry) -> Result<DraftSettings> {
    let is_stored = inputs.file.as_deref().and_then(folder::run_of).is_some();
    let mut draft = DraftSettings::read(&Inputs { is_stored, ..inputs.clone() }, registry)?;
    adapter::prefer_given_quantization(&mut draft);
    adapter::resolve_model_path(&mut draft)?;
    adapter::cover_experts_by_default(&mut draft);
    adapter::raise_lora_learning_rates(&mut draft);
    Ok(draft)
}

/// A [`Job`] that is still being resolved, so its settings may change.
struct Resolver {
    draft: DraftSettings,
    registry: Registry,
    actor: Pretrained,
    tokenizer: Arc<Tokenizer>,
    template_reads_clock: bool,
    world: World,
    cluster: Arc<Cluster>,
    layout: Layout,
    strategies: Strategies,
    /// `None` on the CPU.
    kernel_checker: Option<KernelChecker>,
    /// The shortest context length of the models found so far, in tokens.
    context_length: usize,
    /// The model that a stored run started from, if the command uses the model that it trained.
    starting_model: Option<String>,
    /// The tools, environment or agent. It is started before any data is read, since prompts include the tools'
    /// schemas.
    task: Option<Arc<Task>>,
    /// The reward functions are also started before any data is read, since they decide which columns are kept. An
    /// error in starting them is deferred, because it matters only if some row needs a score.
    reward_functions: Option<Result<Vec<PythonReward>>>,
}

impl Resolver {
    /// Does what every command needs: finds the model, loads its tokenizer, opens the device, and groups the ranks.
    fn open(inputs: &Inputs, world: World) -> Result<Self> {
        let registry = Registry::discover()?;
        let mut draft = read_settings(inputs, &registry)?;
        end_when_stuck(world, draft.settings.trainer.hang_timeout as u64, IF_STUCK)?;

        let actor = models::locate_actor(&mut draft.settings)?;
        let mut tokenizer = load_tokenizer(&mut draft.settings, &actor)?;

        let mut kernels = device::open(&draft.settings, world)?;
        let mut kernel_checker = None;
        if kernels.gpu().is_some() {
            let checker = KernelChecker::new(kernels, &draft.settings.gpu, world.group)?;
            kernels = checker.kernels.clone();
            kernel_checker = Some(checker);
        }

        let topology = parallel::measure_topology(world, &*kernels, &mut draft)?;
        let (strategies, layout) = parallel::plan(topology, &mut draft, &registry, &actor.config)?;
        let ranks = Ranks::new(world.group, layout.plan, kernels.device())?;

        let template_reads_clock = template_time::is_needed(&draft.settings, &tokenizer);
        if template_reads_clock {
            template_time::pin(&mut draft.settings, &mut tokenizer, world.group)?;
        }
        Ok(Self {
            draft,
            registry,
            context_length: actor.config.context,
            actor,
            tokenizer: tokenizer.into(),
            template_reads_clock,
            world,
            cluster: strategies.cluster(ranks, kernels).into(),
            layout,
            strategies,
            kernel_checker,
            starting_model: None,
            task: None,
            reward_functions: None,
        })
    }

    /// Reads and checks a dataset.
    fn load_data(&mut self, purpose: DataPurpose) -> Result<Dataset> {
        self.start_task()?;
        let generator = self.row_generator(purpose)?;
        let keeps_columns = self.start_reward_functions();
        let asks_for_several_responses = self.draft.is_given("rollout.n") && self.draft.settings.rollout.n > 1;
        let settings = &mut self.draft.settings;
        let filters_by_reward = purpose == DataPurpose::Training && settings.objective == Objective::Sft;
        let preprocessor = Preprocessor {
            data: Data { min_reward: settings.data.min_reward.filter(|_| filters_by_reward), ..settings.data.clone() },
            objective: settings.objective,
            max_length: settings.model.max_length,
            task_tools: self.task.as_deref().map(Task::tools),
            keeps_columns,
            samples_responses: asks_for_several_responses && settings.objective.shape() == RowKind::Prompts,
            tokenizer: self.tokenizer.clone(),
            context: self.context_length,
            vocab_size: self.actor.config.vocabulary,
        };
        if generator.is_none() {
            make_data_paths_absolute(&mut settings.data, purpose)?;
        }
        Dataset::read(preprocessor, generator, purpose, settings.seed)
    }

    /// On a GPU, checks the kernels that the actor and the other models use. This comes before memory is estimated,
    /// since a kernel that is replaced by its reference may need more.
    fn check_kernels(&mut self, actor_use: ModelUse, others: &[(&ModelConfig, ModelUse)]) -> Result<()> {
        let Some(checker) = &mut self.kernel_checker else { return Ok(()) };
        let actor_use = ModelUse { is_quantized: self.draft.settings.quantization_setting().is_some(), ..actor_use };
        checker.check([(&self.actor.config, actor_use)].into_iter().chain(others.iter().copied()))?;
        self.layout.topology.hardware = Hardware::of(&*self.cluster.kernels);
        Ok(())
    }

    /// Returns the facts that all commands share. Each command adds its own.
    fn common_facts(&self, command: Command) -> RunFacts {
        RunFacts {
            command,
            actor_is_moe: self.actor.config.routers > 0,
            has_chat_template: self.tokenizer.has_template(),
            template_reads_clock: self.template_reads_clock,
            is_on_gpu: self.layout.is_gpu(),
            world_size: self.layout.topology.world_size,
            shards_gradients: self.layout.plan.sharded >= Sharded::Gradients,
            ..RunFacts::default()
        }
    }

    /// Freezes the settings.
    fn finish(self, facts: &RunFacts) -> Job {
        Job {
            settings: ResolvedSettings::new(self.draft, facts).into(),
            actor: self.actor,
            tokenizer: self.tokenizer,
            world: self.world,
            cluster: self.cluster,
            layout: self.layout,
            strategies: self.strategies,
            checked_kernels: self.kernel_checker.map(|checker| checker.kernels),
            context_length: self.context_length,
            task: self.task,
        }
    }
}

fn load_tokenizer(settings: &mut Settings, actor: &Pretrained) -> Result<Tokenizer> {
    let adapter = settings.model.lora_adapter.as_deref();
    let mut tokenizer = Tokenizer::load_adapted(actor.files.folder(), adapter, settings.data.chat_options())?;
    if matches!(settings.objective, Objective::Sft | Objective::Dpo | Objective::Distill) {
        tokenizer.stop_at_turn_end()?;
    }
    if let Some(template) = &mut settings.data.chat_template {
        *template = absolute_name(template)?;
    }
    tokenizer.require_fits_embedding(actor.config.vocabulary, actor.name())?;
    Ok(tokenizer)
}

/// Stored settings must reproduce the run from any working directory, so every path in them is absolute.
fn make_data_paths_absolute(data: &mut Data, purpose: DataPurpose) -> Result<()> {
    let files = if purpose == DataPurpose::Validation {
        let example = builtin::ARITHMETIC_TEST;
        ensure!(
            !data.val_files.is_empty(),
            "there is no validation data; set data.val_files to a file, or to {example}"
        );
        &mut data.val_files
    } else {
        let example = builtin::ARITHMETIC_TRAIN;
        ensure!(
            !data.train_files.is_empty(),
            "there is no training data; set data.train_files to a file, or to {example}"
        );
        &mut data.train_files
    };
    for name in files {
        *name = absolute_name(name)?;
    }
    Ok(())
}
