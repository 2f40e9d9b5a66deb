//! Resolves a run for `rlhf plan`, on a cluster that is only described. It needs the model's config, but neither its
//! weights nor any data.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rlhf_data::RowKind;
use rlhf_dist::World;
use rlhf_host::Registry;
use rlhf_kernels::gpu;
use rlhf_model::{ClassifierConfig, Hardware};
use rlhf_settings::{Device, DraftSettings, Inputs, ResolvedSettings, RunFacts, Settings};
use rlhf_track::console;
use rlhf_track::statistics::GB;

use super::training::{first_batch, training};
use super::{correction, limits, models, parallel, plugins, read_settings, sizes};
use crate::estimate::{self, BatchShape, Ledger, Rates, SimulatedBatch};
use crate::layout::Topology;
use crate::pretrained::{Pretrained, locate_with_adapter};
use crate::spec::{DataSpec, PromptBatch, RunSpec};
use crate::strategies::Strategies;
use crate::{device, host_memory};

pub struct PlannedRun {
    /// The spec before its sizes are chosen, since each layout chooses its own.
    pub(super) unsized_spec: RunSpec,
    pub(super) batch: BatchShape,
    /// The draft and the registry are kept to start the strategies of other layouts.
    pub(super) draft: DraftSettings,
    pub(super) registry: Registry,
    strategies: Strategies,
}

/// What a plan takes from the data and the rewards.
struct PlanInputs {
    data: DataSpec,
    batch: BatchShape,
    reward_model: Option<Arc<ClassifierConfig>>,
}

impl PlannedRun {
    /// `world_size` and `ranks_per_node` override verl's keys for them.
    pub fn new(inputs: &Inputs, world_size: Option<usize>, ranks_per_node: Option<usize>) -> Result<Self> {
        let registry = Registry::discover()?;
        let mut draft = read_settings(inputs, &registry)?;
        let topology = described_topology(&draft, world_size, ranks_per_node)?;

        let plugins = plugins::start_objective(&mut draft, &registry)?;
        let name = draft.settings.model.path.as_deref();
        let name = name.context("no model is named; set model.path to a folder, a hub name or a config.json")?;
        let actor = Pretrained::locate_config(name)?;
        let auxiliary = models::locate_needed(&plugins, &mut draft.settings, &actor, Pretrained::locate_config)?;

        let PlanInputs { data, batch, reward_model } = workload(inputs, &draft.settings, actor.config.context)?;
        let ppo = correction::resolve_ppo(&mut draft, &plugins, data, topology.hardware)?;
        let (strategies, layout) = parallel::plan(topology, &mut draft, &registry, &actor.config)?;
        // A plan neither stores its settings nor lists the unused ones, so it needs no facts about which apply.
        let settings = ResolvedSettings::new(draft.clone(), &RunFacts::default()).into();
        let models = models::model_specs(&actor, &auxiliary, reward_model).into();
        let unsized_spec = RunSpec { settings, data, models, ppo, layout };
        Ok(Self { unsized_spec, batch, draft, registry, strategies })
    }

    /// Returns the spec that a real run would resolve, and the time of its step at these `rates`. A real run knows only
    /// the typical rates, so those choose the sizes here too.
    pub fn predict(&self, rates: Rates) -> Result<(RunSpec, Ledger)> {
        let batch = SimulatedBatch::new(&self.batch, &self.strategies);
        let spec = sizes::choose(&self.unsized_spec, &batch)?;
        let ledger = estimate::step_time(&spec, &batch, rates)?;
        Ok((spec, ledger))
    }

    pub fn topology(&self) -> Topology {
        self.unsized_spec.layout.topology
    }
}

fn described_topology(
    draft: &DraftSettings,
    world_size: Option<usize>,
    ranks_per_node: Option<usize>,
) -> Result<Topology> {
    let verl = draft.verl_cluster();
    let world_size = world_size.or(verl.map(|cluster| cluster.world_size)).unwrap_or(1);
    let verl_ranks_per_node =
        verl.map(|cluster| cluster.ranks_per_node).filter(|&size| world_size.is_multiple_of(size));
    let ranks_per_node = ranks_per_node.or(verl_ranks_per_node).unwrap_or(world_size);
    ensure!(
        world_size.is_multiple_of(ranks_per_node),
        "--ranks-per-node is {ranks_per_node}, which does not divide the {world_size} ranks"
    );
    let settings = &draft.settings;
    let hardware = described_hardware(settings)?;
    let memory = match (hardware.gpu_bytes, settings.trainer.memory_gb) {
        (Some(gpu_bytes), _) => gpu_bytes,
        (None, Some(gb)) => (gb * GB) as u64,
        (None, None) => host_memory::available() / ranks_per_node as u64,
    };
    Ok(Topology { world_size, ranks_per_node, memory, hardware })
}

/// Returns each rank's device as the settings describe it. What they leave open is taken from this machine.
fn described_hardware(settings: &Settings) -> Result<Hardware> {
    let is_gpu = match settings.device {
        Device::Cuda(_) => true,
        Device::Auto => gpu::count().is_ok(),
        Device::Cpu => false,
    };
    let precision = device::dtype(settings.precision, is_gpu);
    if !is_gpu {
        return Ok(Hardware { precision, ..Hardware::CPU });
    }
    let gpu_bytes = match settings.trainer.memory_gb {
        Some(gb) => (gb * GB) as u64,
        None => {
            let kernels = gpu::open(0, precision, None)
                .context("there is no GPU here to measure; describe one with trainer.memory_gb")?;
            Hardware::of(&*kernels).gpu_bytes.context("the device is no GPU")?
        }
    };
    let uses_reference_attention =
        settings.gpu.use_reference.iter().any(|name| Hardware::ATTENTION.contains(&name.as_str()));
    Ok(Hardware { precision, gpu_bytes: Some(gpu_bytes), uses_reference_attention })
}

/// Uses the real data if the settings name some that can be read here.
fn workload(inputs: &Inputs, settings: &Settings, context_length: usize) -> Result<PlanInputs> {
    let responses_per_row = match settings.objective.shape() {
        RowKind::Prompts => settings.rollout.n,
        RowKind::Demonstrations => 1,
        RowKind::Pairs => 2,
    };
    limits::check_step(settings.data.batch_size, responses_per_row)?;
    if settings.has_training_data() {
        match real_workload(inputs) {
            Ok(workload) => return Ok(workload),
            Err(error) => console::warn(format!(
                "the lengths are taken to be their limits, since the run cannot be checked here: {error:#}"
            )),
        }
    }
    Ok(workload_at_limits(settings, responses_per_row, context_length))
}

fn real_workload(inputs: &Inputs) -> Result<PlanInputs> {
    // Only the data is wanted, so no GPU is opened.
    let mut inputs = inputs.clone();
    inputs.overrides.push("device=cpu".into());
    let mut run = training(&inputs, World::default())?;
    let batch = first_batch(&run.train, &mut run.order, &run.spec)?;
    Ok(PlanInputs { data: run.spec.data, batch, reward_model: run.spec.models.reward.clone() })
}

/// Takes every prompt and response to be as long as the settings allow.
fn workload_at_limits(settings: &Settings, responses_per_row: usize, context_length: usize) -> PlanInputs {
    let shape = settings.objective.shape();
    let prompt = settings.data.max_prompt_length;
    let response = settings.data.max_response_length;
    let sequence = prompt + if shape == RowKind::Pairs { 2 * response } else { response };
    let data = DataSpec {
        replays: false,
        is_offline: shape != RowKind::Prompts,
        has_rollout_log_probs: false,
        longest_prompt: prompt,
        longest_sequence: sequence,
        mean_sequence: sequence,
        validation_prompts: None,
    };
    let prompts = PromptBatch { count: settings.data.batch_size, longest: prompt.min(context_length) };
    let batch = BatchShape::synthetic(prompts, responses_per_row, response.min(context_length));
    let mut reward_model = None;
    if let Some(name) = &settings.reward.model.path {
        match read_reward_config(name) {
            Ok(config) => reward_model = Some(config.into()),
            Err(error) => console::warn(format!("the reward model is left out: {error:#}")),
        }
    }
    PlanInputs { data, batch, reward_model }
}

fn read_reward_config(name: &str) -> Result<ClassifierConfig> {
    let (base, adapter) = locate_with_adapter(name)?;
    ClassifierConfig::read(base.folder(), adapter.as_ref())
}
