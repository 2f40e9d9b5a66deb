//! Refuses a run that does not fit in memory, and finds the settings with which it would.

use anyhow::{Result, ensure};
use rlhf_dist::World;
use rlhf_settings::{Section, Settings};
use rlhf_track::statistics::GB;

use super::memory;
use crate::host_memory;
use crate::spec::RunSpec;

const RECOMPUTE: &str = "actor.recompute=true critic.recompute=true";
const SMALL_BATCHES: &str = "actor.max_tokens=256 critic.max_tokens=256 rollout.max_sequences=8";
const LORA: &str = "model.lora_rank=16";
const OFFLOAD_OPTIMIZER: &str = "actor.optimizer_offload=true critic.optimizer_offload=true";
const OFFLOAD_WEIGHTS: &str = "actor.param_offload=true critic.param_offload=true reference.param_offload=true";

/// Like [`check_fits`], but on a GPU it also checks this node's host memory.
pub fn check_fits_here(spec: &RunSpec, world: World) -> Result<()> {
    if spec.layout.is_gpu() {
        let memory = memory(spec)?;
        let needed = (memory.offloaded + memory.batch) * world.placement.local_world_size as u64;
        let available = host_memory::available();
        ensure!(
            needed <= available,
            "the batch and offloading need about {:.1} GB of this host's memory, and {:.1} GB is available; lower \
             data.batch_size, offload less, or shard with --plugin fsdp",
            needed as f64 / GB,
            available as f64 / GB
        );
    }
    check_fits(spec)
}

pub fn check_fits(spec: &RunSpec) -> Result<()> {
    let estimate = memory(spec)?;
    if estimate.fits() {
        return Ok(());
    }
    let mut remedies = Vec::new();
    for candidate in candidates(spec) {
        let changes: Vec<&str> = candidate.split(' ').filter(|change| is_for_a_model_of(spec, change)).collect();
        let mut settings = Settings::clone(&spec.settings);
        for (key, value) in changes.iter().filter_map(|change| change.split_once('=')) {
            settings.set(key, &value.into())?;
        }
        let changed = memory(&spec.with_settings(settings))?;
        if changed.fits() {
            remedies.push(format!("{} ({:.1} GB)", changes.join(" "), changed.peak() as f64 / GB));
        }
    }
    estimate.require_fit(&remedies)
}

/// Lists the changes to try, each as command-line arguments.
fn candidates(spec: &RunSpec) -> Vec<String> {
    let mut candidates = vec![RECOMPUTE.to_owned()];
    if spec.layout.is_gpu() {
        candidates.push(OFFLOAD_OPTIMIZER.into());
    }
    let is_quantized = spec.settings.quantization_setting().is_some();
    if spec.layout.is_gpu() && !is_quantized {
        candidates.extend([
            format!("{OFFLOAD_OPTIMIZER} {OFFLOAD_WEIGHTS}"),
            format!("{OFFLOAD_OPTIMIZER} {OFFLOAD_WEIGHTS} {RECOMPUTE}"),
        ]);
    }
    let one_mini_batch = spec.settings.actor.learning.mini_batch_size.min(spec.settings.data.batch_size);
    candidates.extend([
        "rollout.max_sequences=8".into(),
        "rollout.lag=0".into(),
        "rollout.max_episodes=8".into(),
        format!("{RECOMPUTE} {SMALL_BATCHES}"),
        LORA.into(),
        format!("{LORA} {RECOMPUTE}"),
        format!("{LORA} {RECOMPUTE} {SMALL_BATCHES}"),
        format!("data.batch_size={one_mini_batch}"),
    ]);
    candidates
}

/// Returns false for a setting of a critic or a reference policy that the run does not have.
fn is_for_a_model_of(spec: &RunSpec, change: &str) -> bool {
    match change.split('.').next() {
        Some("critic") => spec.models.auxiliary.critic.is_some(),
        Some("reference") => spec.models.auxiliary.reference.is_some(),
        _ => true,
    }
}
