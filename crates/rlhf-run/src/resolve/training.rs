//! Resolves a training run: turns the user's settings, the models' configs and the data into a checked [`TrainingJob`].

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use rlhf_core::Needs;
use rlhf_dist::World;
use rlhf_host::{Instance, suggestion};
use rlhf_model::ModelUse;
use rlhf_rewards::Rewards;
use rlhf_rollout::{BatchOrder, DataPurpose, Dataset};
use rlhf_settings::{Command, DraftSettings, Inputs, Objective, RunFacts};
use rlhf_track::Service;

use super::{Resolver, checks, correction, limits, models, plugins, sizes};
use crate::estimate::{BatchShape, SimulatedBatch};
use crate::job::TrainingJob;
use crate::spec::{DataSpec, ModelSpecs, PromptBatch, RunSpec};

/// Checks everything that can be checked without loading weights. Every rank calls it, and all reach the same spec.
pub fn training(inputs: &Inputs, world: World) -> Result<TrainingJob> {
    let mut resolver = Resolver::open(inputs, world)?;
    let trackers = trackers(&mut resolver.draft)?;
    let mut plugins = plugins::start_objective(&mut resolver.draft, &resolver.registry)?;
    let auxiliary = resolver.locate_auxiliary_models(&plugins)?;

    let train = resolver.load_data(DataPurpose::Training)?;
    let settings = &resolver.draft.settings;
    let validates = settings.val.only || settings.has_validation_data();
    let val = if validates { Some(resolver.load_data(DataPurpose::Validation)?) } else { None };

    let mut rewards = Rewards::new(world.group);
    let mut curriculum = None;
    if resolver.draft.settings.objective == Objective::Ppo {
        curriculum = plugins::start_all(&mut resolver.draft, &resolver.registry, "curriculum")?.pop();
        ensure!(
            curriculum.is_none() || !train.is_offline,
            "a curriculum chooses prompts to sample for, and these rows have stored responses; leave plugins.curriculum out"
        );
        let datasets: Vec<&Dataset> = [&train].into_iter().chain(&val).collect();
        rewards = resolver.start_rewards(&datasets)?;
        rewards.shapers = plugins::start_all(&mut resolver.draft, &resolver.registry, "shapers")?;
    }

    let settings = &resolver.draft.settings;
    limits::check_training(settings, &train, val.as_ref())?;
    let uses_groups = plugins.estimator_needs(Needs::GROUPS) || settings.algorithm.filter_groups.enable;
    let has_stored_groups = train.is_offline && uses_groups;
    let mut order = BatchOrder::new(&train, has_stored_groups, settings)?;
    for function in rewards.functions() {
        function.total_steps = order.steps;
        function.steps_per_epoch = order.steps_per_epoch();
    }

    let replays = curriculum.as_ref().is_some_and(|plugin| plugin.descriptor().needs(Needs::EPISODES));
    let data = DataSpec { replays, ..data_spec(&train, val.as_ref()) };
    let reward_model = rewards.reward_model().map(|model| model.config.clone());
    let models = models::model_specs(&resolver.actor, &auxiliary, reward_model);
    let ppo = correction::resolve_ppo(&mut resolver.draft, &plugins, data, resolver.layout.hardware())?;
    checks::check_settings(&resolver.draft.settings, &models, validates)?;
    if let Some(algorithm) = plugins.ppo() {
        checks::check_ppo(&resolver.draft, algorithm, &train)?;
    }
    resolver.check_training_kernels(&models, data)?;
    sizes::keep_stored_sizes(&mut resolver.draft, world.group)?;

    let has_external_plugins = rewards.plugins().chain(plugins.instances()).any(|(_, plugin)| plugin.is_from_file())
        || curriculum.as_ref().is_some_and(Instance::is_from_file);
    // These facts decide which settings apply to the run, and which are reported as unused.
    let facts = RunFacts {
        is_offline: data.is_offline,
        samples: data.needs_sampling(),
        validates,
        computes_rewards: !rewards.is_empty(),
        has_external_plugins,
        estimator: plugins.ppo().map(|algorithm| algorithm.advantage.descriptor().name.clone()),
        has_critic: auxiliary.critic.is_some(),
        has_reference: auxiliary.reference.is_some(),
        has_teacher: auxiliary.teacher.is_some(),
        critic_is_moe: auxiliary.critic.as_ref().is_some_and(|critic| critic.config.routers > 0),
        has_remote_tracker: trackers.iter().any(|&tracker| tracker != Service::TensorBoard),
        ..resolver.common_facts(Command::Train)
    };
    let mut job = resolver.finish(&facts);

    // The micro-batch and KV cache sizes are chosen last, because the choice depends on estimates of memory and time
    // for the rest of the spec.
    let spec_without_sizes =
        RunSpec { settings: job.settings.clone(), data, models: models.into(), ppo, layout: job.layout };
    let batch = first_batch(&train, &mut order, &spec_without_sizes)?;
    let spec = sizes::choose_on_ranks(&spec_without_sizes, &SimulatedBatch::new(&batch, &job.strategies), world.group)?;
    job.settings = spec.settings.clone();

    checks::check_ranks_read_same_data(&train, val.as_ref(), world.group)?;
    Ok(TrainingJob { job, spec: Arc::new(spec), plugins, rewards, curriculum, train, val, order, auxiliary, trackers })
}

impl Resolver {
    /// On a GPU, compares the kernels that the run's models use with their reference implementations.
    fn check_training_kernels(&mut self, models: &ModelSpecs, data: DataSpec) -> Result<()> {
        let mut others = Vec::new();
        for (role, model) in models.auxiliary.iter() {
            others.push((&model.config, ModelUse { trains: role.is_trained(), ..ModelUse::default() }));
        }
        if let Some(decoder) = models.reward.as_ref().and_then(|reward| reward.decoder()) {
            others.push((decoder, ModelUse::default()));
        }
        self.check_kernels(ModelUse { trains: true, samples: data.needs_sampling(), ..ModelUse::default() }, &others)
    }
}

fn data_spec(train: &Dataset, val: Option<&Dataset>) -> DataSpec {
    let sampled_val = val.filter(|val| !val.is_offline);
    DataSpec {
        is_offline: train.is_offline,
        has_rollout_log_probs: train.rows_with_log_probs() > 0,
        replays: false,
        longest_prompt: train.longest_prompt(),
        longest_sequence: train.longest_sequence(),
        mean_sequence: train.mean_sequence(),
        validation_prompts: sampled_val
            .map(|val| PromptBatch { count: val.chunk_size(), longest: val.longest_prompt() }),
    }
}

/// Returns the shape of the first step's batch, from which the time of a step is predicted.
pub(super) fn first_batch(train: &Dataset, order: &mut BatchOrder, spec: &RunSpec) -> Result<BatchShape> {
    let (_epoch, rows) = order.peek(0);
    let examples = train.examples(&rows)?;
    let examples = examples.iter().map(|example| &**example);
    Ok(BatchShape::of(examples, spec.settings.rollout.n, spec.settings.data.max_response_length))
}

/// Returns the trackers that `trainer.logger` names.
fn trackers(draft: &mut DraftSettings) -> Result<Vec<Service>> {
    const SUPPORTED: [&str; 4] = ["console", "wandb", "tensorboard", "swanlab"];
    let mut trackers = Vec::new();
    for name in draft.settings.trainer.logger.clone() {
        match &*name.to_lowercase() {
            "wandb" | "tracking" => trackers.push(Service::Wandb),
            "tensorboard" => trackers.push(Service::TensorBoard),
            "swanlab" => trackers.push(Service::SwanLab),
            // verl's `file` logger needs nothing, since metrics.jsonl is always written.
            "console" | "file" => {}
            "mlflow" | "clearml" | "trackio" | "vemlp_wandb" => {
                draft.report_no_effect("rlhf has no such tracker", &format!("trainer.logger={name}"))
            }
            _ => bail!(
                "trainer.logger names `{name}`, which is none of {}{}",
                SUPPORTED.join(", "),
                suggestion(&name, SUPPORTED)
            ),
        }
    }
    Ok(trackers)
}
