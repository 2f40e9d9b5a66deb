//! Plans a run on a cluster that is only described.

use anyhow::{Context, Result, ensure};
use rlhf_data::Shape;
use rlhf_dist::World;
use rlhf_host::Registry;
use rlhf_kernels::gpu;
use rlhf_model::{ClassifierConfig, Hardware};
use rlhf_settings::{Config, Device, Inputs, Settings};
use rlhf_track::console;
use rlhf_track::statistics::GB;

use super::adapter::locate_with_adapter;
use super::job::resolve;
use super::machines::{Machines, Strategies};
use super::pretrained::Pretrained;
use super::recipe::Recipe;
use super::sizing::{Layout, Lengths, Sample, Sizing};
use super::{Plan, device, limits};
use crate::memory::available;

/// A run whose sizes have not been chosen yet.
pub struct Described {
    pub sizing: Sizing,
    pub config: Config,
    pub sample: Sample,
    pub strategies: Strategies,
    pub registry: Registry,
}

/// `ranks` and `ranks_per_node` win over verl's keys for them.
pub fn describe(inputs: &Inputs, ranks: Option<usize>, ranks_per_node: Option<usize>) -> Result<Described> {
    let registry = Registry::discover()?;
    let config = resolve(inputs, &registry)?;
    let verls = config.verl_cluster();
    let ranks = ranks.or(verls.map(|[nodes, each]| nodes * each)).unwrap_or(1);
    let ranks_per_node = ranks_per_node
        .unwrap_or(verls.map(|[_, each]| each).filter(|&each| ranks.is_multiple_of(each)).unwrap_or(ranks));
    ensure!(
        ranks.is_multiple_of(ranks_per_node),
        "--ranks-per-node is {ranks_per_node}, which does not divide the {ranks} ranks"
    );
    let (memory, hardware) = each_rank(&config.settings, ranks_per_node)?;

    size(inputs, config, registry, Machines { ranks, ranks_per_node, memory, hardware })
}

/// The memory and kind of a rank's device: as the settings describe it, or else like this machine's.
fn each_rank(settings: &Settings, ranks_per_node: usize) -> Result<(u64, Hardware)> {
    let described = settings.trainer.memory_gb.map(|gb| (gb * GB) as u64);
    let is_gpu =
        matches!(settings.device, Device::Cuda(_)) || (settings.device == Device::Auto && gpu::count().is_ok());
    let precision = device::dtype(settings.precision, is_gpu);
    if !is_gpu {
        return Ok((described.unwrap_or(available() / ranks_per_node as u64), Hardware { precision, ..Hardware::CPU }));
    }
    let local = || {
        let kernels = gpu::open(0, precision, None)
            .context("there is no GPU here to measure; describe one with trainer.memory_gb")?;
        Hardware::of(&*kernels).gpu_bytes.context("the device is no GPU")
    };
    let bytes = described.map_or_else(local, Ok)?;
    let replaces_attention = settings.gpu.use_reference.iter().any(|name| Hardware::ATTENTION.contains(&name.as_str()));
    Ok((bytes, Hardware { precision, gpu_bytes: Some(bytes), replaces_attention }))
}

fn size(inputs: &Inputs, mut config: Config, registry: Registry, machines: Machines) -> Result<Described> {
    let recipe = Recipe::start(&mut config, &registry)?;
    let name = config.settings.model.path.as_deref();
    let actor = Pretrained::locate_config(
        name.context("no model is named; set model.path to a folder, a hub name or a config.json")?,
    )?;
    let others = recipe.others(&mut config.settings, |path, _| {
        path.as_deref().map_or(Ok(actor.clone()), Pretrained::locate_config).map(|other| other.beside(&actor))
    })?;

    let data = &config.settings.data;
    let shape = config.settings.objective.shape();
    let prompt = data.max_prompt_length;
    let sequence = data.max_prompt_length + data.max_response_length * if shape == Shape::Pairs { 2 } else { 1 };
    let mut lengths =
        Lengths { is_offline: shape != Shape::Prompts, prompt, sequence, mean: sequence, validation: None };
    let rows = data.batch_size;
    let response = data.max_response_length;
    let n = if lengths.is_offline { 1 + usize::from(shape == Shape::Pairs) } else { config.settings.rollout.n };
    limits::check_responses("a step", rows, n, "rollout.n or data.batch_size")?;
    let real = (!data.train_files.is_empty()).then(|| first_batch(inputs)).transpose().unwrap_or_else(|error| {
        console::warn(format!(
            "the lengths are taken to be their limits, since the run cannot be checked here: {error:#}"
        ));
        None
    });
    let (sample, reward) = match real {
        Some((real, sample)) => {
            lengths = real.lengths;
            (sample, real.reward)
        }
        None => {
            let read = |name: &String| {
                let (base, adapter) = locate_with_adapter(name)?;
                ClassifierConfig::read(base.folder(), adapter.as_ref())
            };
            let reward = config.settings.reward.model.path.as_ref().map(read).transpose().unwrap_or_else(|error| {
                console::warn(format!("the reward model is left out: {error:#}"));
                None
            });
            (
                Sample::made_up(rows, prompt.min(actor.config.context), n, response.min(actor.config.context)),
                reward.map(Into::into),
            )
        }
    };
    let (strategies, plan) = machines.plan(&mut config, &registry, &actor.config)?;
    let sizing = Sizing { actor: actor.config, others, reward, lengths, layout: Layout { machines, plan } };
    Ok(Described { sizing, config, sample, strategies, registry })
}

/// Only the data is wanted, so no GPU is opened.
fn first_batch(inputs: &Inputs) -> Result<(Sizing, Sample)> {
    let overrides = inputs.overrides.iter().cloned().chain(["device=cpu".into()]).collect();
    let mut plan = Plan::new(&Inputs { overrides, ..inputs.clone() }, World::default())?;
    Ok((plan.sizing(), plan.first_batch()?))
}
