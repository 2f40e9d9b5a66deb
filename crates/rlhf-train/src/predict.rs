//! `rlhf plan`: each rank's memory and traffic, on a cluster that is only described.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rlhf_core::Needs;
use rlhf_host::Registry;
use rlhf_kernels::gpu;
use rlhf_model::{DType, Footprint, Hardware, Head, Options, Training};
use rlhf_settings::{Config, Device, Inputs, Settings};
use rlhf_track::console;
use rlhf_track::statistics::GB;
use serde_json::json;

use crate::device;
use crate::job::resolve;
use crate::machines::Machines;
use crate::memory::available;
use crate::plan::Plan;
use crate::plugins::Algorithm;
use crate::pretrained::Pretrained;
use crate::sizing::{Lengths, Sizing, Traffic};

/// `ranks` and `ranks_per_node` win over verl's keys for them.
pub fn predict(inputs: &Inputs, ranks: Option<usize>, ranks_per_node: Option<usize>, as_json: bool) -> Result<()> {
    let registry = Registry::discover()?;
    let mut config = resolve(inputs, &registry)?;
    let verls = config.verl_cluster();
    let ranks = ranks.or(verls.map(|[nodes, each]| nodes * each)).unwrap_or(1);
    let ranks_per_node = ranks_per_node
        .unwrap_or(verls.map(|[_, each]| each).filter(|&each| ranks.is_multiple_of(each)).unwrap_or(ranks));
    ensure!(
        ranks.is_multiple_of(ranks_per_node),
        "--ranks-per-node is {ranks_per_node}, which does not divide the {ranks} ranks"
    );
    let (memory, hardware) = each_rank(&config.settings, ranks_per_node)?;

    let sizing = size(inputs, &mut config, &registry, Machines { ranks, ranks_per_node, memory, hardware })?;
    sizing.fit(&mut config.settings)?;
    let settings = &config.settings;
    let (budget, Traffic { weights, gradients, attention }) = (sizing.budget(settings)?, sizing.traffic(settings)?);
    let memory_rows = [
        ("state", "weights, gradients and moments", budget.state()),
        ("working", "activations, caches and the batch", budget.peak() - budget.state()),
        ("peak", "peak", budget.peak()),
        ("available", "available", memory),
    ];
    let offloaded = (budget.offloaded > 0).then_some(("offloaded", "and offloaded to the host", budget.offloaded));
    let batch = (
        "batch",
        if hardware.is_gpu() { "and the batch, on the host" } else { "the batch, within the peak" },
        budget.batch,
    );
    let memory_rows: Vec<_> = memory_rows
        .into_iter()
        .chain([batch])
        .chain(offloaded)
        .map(|(key, label, bytes)| (key, label, bytes as f64))
        .collect();
    let traffic_rows = [
        ("weights", "gathering weights", weights),
        ("gradients", "reducing gradients", gradients),
        ("attention", "trading tokens for heads", attention),
    ];
    let fits = budget.peak() <= memory;
    if as_json {
        let in_gb = |rows: &[(&str, &str, f64)]| {
            rows.iter().map(|(key, _, bytes)| (*key, bytes / GB)).collect::<serde_json::Value>()
        };
        console::result(
            json!({"ranks": ranks, "memory_gb": in_gb(&memory_rows), "traffic_gb": in_gb(&traffic_rows), "fits": fits}),
        );
        return Ok(());
    }
    let parameters =
        Footprint::of(&sizing.actor, &Options::new(Head::Language, Training::Full))?.all.total() as f64 / 4.0;
    console::result(format!(
        "model: {:.3} billion parameters, {}, and sequences of up to {} tokens",
        parameters / 1e9,
        format_args!(
            "in {} on {}",
            if hardware.precision == DType::F32 { "float32" } else { "bfloat16" },
            if hardware.is_gpu() { "GPUs" } else { "CPUs" }
        ),
        sizing.lengths.sequence
    ));
    console::result(sizing.machines.describe(sizing.plan));
    console::result(sizing.describe(settings)?);
    for (title, rows) in [
        ("Predicted memory of each rank", &memory_rows[..]),
        ("Predicted traffic from each rank in a step", &traffic_rows),
    ] {
        console::result(format!("\n{title}"));
        rows.iter().for_each(|(_, label, bytes)| console::result(format!("  {label:<34}{:>10.2} GB", bytes / GB)));
    }
    console::result(
        sizing
            .check_memory(settings)
            .map_or_else(|error| format!("\nIt does not fit: {error}"), |()| "\nIt fits.".into()),
    );
    Ok(())
}

/// The memory and kind of a rank's device: as the settings describe it, or else like this machine's.
fn each_rank(settings: &Settings, ranks_per_node: usize) -> Result<(u64, Hardware)> {
    let described = settings.trainer.memory_gb.map(|gb| (gb * GB) as u64);
    let is_gpu =
        matches!(settings.device, Device::Cuda(_)) || (settings.device == Device::Auto && gpu::count().is_ok());
    let precision = device::dtype(settings.precision, is_gpu);
    if !is_gpu {
        return Ok((described.unwrap_or(available() / ranks_per_node as u64), Hardware { precision, gpu_bytes: None }));
    }
    let local = || {
        let kernels = gpu::open(0, precision, None)
            .context("there is no GPU here to measure; describe one with trainer.memory_gb")?;
        Hardware::of(&*kernels).gpu_bytes.context("the device is no GPU")
    };
    let bytes = described.map_or_else(local, Ok)?;
    Ok((bytes, Hardware { precision, gpu_bytes: Some(bytes) }))
}

fn size(inputs: &Inputs, config: &mut Config, registry: &Registry, machines: Machines) -> Result<Sizing> {
    let algorithm = Algorithm::start(config, registry)?;
    let Settings { model, critic, reference, data, .. } = &config.settings;
    let actor = locate(
        model.path.as_deref().context("no model is named; set model.path to a folder, a hub name or a config.json")?,
    )?;
    let other = |is_needed: bool, path: &Option<String>| {
        is_needed
            .then(|| path.as_deref().map_or(Ok(actor.clone()), locate).map(|other| other.beside(&actor)))
            .transpose()
    };
    let critic = other(algorithm.advantage_needs(Needs::VALUES), &critic.path)?;
    let reference = other(algorithm.needs_reference(), &reference.path)?;

    let (prompt, sequence) = (data.max_prompt_length, data.max_prompt_length + data.max_response_length);
    let (mut lengths, mut reward_bytes) =
        (Lengths { is_offline: false, prompt, sequence, mean: sequence, validation: None }, 0);
    if !data.train_files.is_empty() {
        // Only the data is wanted, so no GPU is opened.
        let overrides = inputs.overrides.iter().cloned().chain(["device=cpu".into()]).collect();
        match Plan::new(&Inputs { overrides, ..inputs.clone() }).map(|plan| plan.sizing()) {
            Ok(real) => (lengths, reward_bytes) = (real.lengths, real.reward_bytes),
            Err(error) => console::warn(format!(
                "the lengths are taken to be their limits, since the run cannot be checked here: {error:#}"
            )),
        }
    }
    let (_, plan) = machines.plan(config, registry, &actor.config)?;
    Ok(Sizing { actor: actor.config, critic, reference, reward_bytes, lengths, machines, plan })
}

pub(crate) fn locate(name: &str) -> Result<Pretrained> {
    let folder = Path::new(name).ends_with("config.json").then(|| Path::new(".").join(name).with_file_name(""));
    Pretrained::locate(&folder.map_or(name.into(), |folder| folder.to_string_lossy().into_owned()))
}
