//! Refuses settings that contradict each other, the plugins or the data.

use anyhow::{Result, bail, ensure};
use rlhf_core::{Needs, Sharded};
use rlhf_dist::ProcessGroup;
use rlhf_rollout::Dataset;
use rlhf_settings::{DraftSettings, Settings};
use rlhf_train::ppo::PpoAlgorithm;

use crate::folder;
use crate::layout::Layout;
use crate::spec::{ModelSpecs, Role};

const MAX_LAG: usize = 64;

pub fn check_quantization(settings: &Settings, layout: Layout) -> Result<()> {
    let Some(setting) = settings.quantization_setting() else { return Ok(()) };
    ensure!(!(settings.model.int4 && settings.model.int8), "model.int4 and model.int8 are both set; choose one");
    let plan = layout.plan;
    ensure!(
        plan.sharded < Sharded::Parameters && plan.tensor_ranks * plan.expert_ranks == 1,
        "{setting} needs weights that are not sharded or split; leave it out, or use only --plugin ddp"
    );
    let offloads = settings.actor.learning.param_offload || settings.critic.learning.param_offload;
    ensure!(
        !(offloads && layout.is_gpu()),
        "{setting} keeps the weights on the GPU; leave out actor.param_offload and critic.param_offload"
    );
    Ok(())
}

pub fn check_settings(settings: &Settings, models: &ModelSpecs, validates: bool) -> Result<()> {
    let Settings { rollout, model, val, checkpoint, .. } = settings;
    ensure!(
        rollout.temperature as f32 >= 1e-3,
        "rollout.temperature={} cannot be trained on; it must be at least 0.001",
        rollout.temperature
    );
    ensure!(rollout.lag <= MAX_LAG, "rollout.lag={} is more than the limit of {MAX_LAG} steps; lower it", rollout.lag);
    ensure!(
        model.lora_rank == 0 || !model.lora_targets.is_empty(),
        "model.lora_targets is empty; name modules, or all-linear"
    );
    if let Some(setting) = settings.quantization_setting() {
        ensure!(model.lora_rank > 0, "{setting} is for a frozen base; set model.lora_rank, or leave it out");
    }
    check_mini_batch(Role::Actor, settings)?;
    if models.auxiliary.critic.is_some() {
        check_mini_batch(Role::Critic, settings)?;
    }
    ensure!(
        checkpoint.best.is_none() || (validates && val.every.is_some()),
        "checkpoint.best needs validation during the run; set data.val_files and val.every"
    );
    if validates
        && let Some(rollout_dumps) = &rollout.dump_dir
        && let Some(val_dumps) = &val.dump_dir
    {
        ensure!(
            folder::resolved(rollout_dumps) != folder::resolved(val_dumps),
            "rollout.dump_dir and val.dump_dir are one folder, where each would write over the other's STEP.jsonl; \
             name two"
        );
    }
    Ok(())
}

fn check_mini_batch(role: Role, settings: &Settings) -> Result<()> {
    let size = role.learning(settings).mini_batch_size;
    let batch_size = settings.data.batch_size;
    ensure!(
        size <= batch_size,
        "{}.mini_batch_size (ppo_mini_batch_size) is {size}, more than the batch of {batch_size}; lower it",
        role.name()
    );
    Ok(())
}

pub fn check_ppo(draft: &DraftSettings, algorithm: &PpoAlgorithm, train: &Dataset) -> Result<()> {
    let settings = &draft.settings;
    if train.rows_with_log_probs() > 0 {
        check_stored_temperature(train, settings.rollout.temperature)?;
    }
    let estimator = &algorithm.advantage.descriptor().name;
    ensure!(
        !train.is_offline || !algorithm.advantage_needs(Needs::BASELINES),
        "the estimator `{estimator}` samples a greedy baseline, so it cannot train on stored trajectories; choose \
         another"
    );
    ensure!(
        draft.wants_critic().is_none_or(|wanted| wanted == algorithm.advantage_needs(Needs::VALUES)),
        "critic.enable disagrees with the estimator `{estimator}`, which alone decides whether there is a critic; \
         leave it out"
    );
    ensure!(
        train.is_offline || !settings.algorithm.filter_groups.enable || settings.rollout.n > 1,
        "algorithm.filter_groups compares the responses to a prompt, and rollout.n is 1; raise it"
    );
    Ok(())
}

/// Stored log-probabilities are valid only at the temperature at which they were sampled.
fn check_stored_temperature(train: &Dataset, temperature: f64) -> Result<()> {
    for source in train.files() {
        let Some(provenance) = &source.provenance else { continue };
        let sampled = provenance.temperature;
        ensure!(
            sampled <= 0.0 || sampled == temperature,
            "{} was sampled at temperature {sampled}, so its log-probabilities do not hold at {temperature}; set \
             rollout.temperature={sampled}",
            source.name
        );
    }
    Ok(())
}

/// Each rank reads the data for itself, perhaps from its own node's disk.
pub fn check_ranks_read_same_data(train: &Dataset, val: Option<&Dataset>, world: ProcessGroup) -> Result<()> {
    let own = [Some(train), val].map(|data| data.map(|data| data.fingerprint().to_owned()));
    let hashes = world.all_gather_object(own)?;
    match hashes.iter().position(|other| *other != hashes[0]) {
        Some(rank) => bail!("rank {rank} read other rows than rank 0 did; give every host the same data files"),
        None => Ok(()),
    }
}
