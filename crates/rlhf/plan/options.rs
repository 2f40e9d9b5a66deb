//! The settings as the runtime takes them.

use rlhf_model::{EngineConfig, Hardware, Head, Hold, Limits, Lora, Options, Sampling, Training};
use rlhf_settings::{Learning, Objective, Recompute, Settings};
use rlhf_track::statistics::GB;

/// For the KV cache, where no plan has chosen. A GPU's also keeps to what is free.
pub const CACHE_GB: f64 = 2.0;

const GPU_SHARE: f64 = 0.9;

/// The tokens in a pass beyond which the products run no faster.
pub fn fastest_pass(hardware: Hardware) -> usize {
    if hardware.is_gpu() { 16_384 } else { (256 * rayon::current_num_threads()).clamp(1024, 4096) }
}

pub fn pass_limits(learning: &Learning, settings: &Settings, hardware: Hardware) -> Limits {
    Limits {
        tokens: learning.max_tokens.unwrap_or(fastest_pass(hardware)),
        sequences: learning.micro_batch_size.unwrap_or(usize::MAX),
        share_prefixes: settings.model.share_prefixes,
    }
}

/// For training, and with no end tokens.
pub fn engine_config(settings @ Settings { rollout, .. }: &Settings, hardware: Hardware) -> EngineConfig {
    let sequences = rollout.max_sequences.unwrap_or(if hardware.is_gpu() { 1024 } else { 128 });
    let cache_bytes = match hardware.gpu_bytes {
        Some(all) => rollout.gpu_memory_utilization.unwrap_or(GPU_SHARE) * all as f64,
        None => rollout.cache_gb.unwrap_or(CACHE_GB) * GB,
    };
    EngineConfig {
        sampling: Sampling {
            temperature: rollout.temperature as f32,
            top_k: rollout.top_k,
            top_p: rollout.top_p as f32,
        },
        max_new_tokens: settings.data.max_response_length,
        end_tokens: Vec::new(),
        limits: Limits { sequences, ..pass_limits(&settings.actor.learning, settings, hardware) },
        cache_bytes: cache_bytes as usize,
        graphs: hardware.is_gpu() && settings.gpu.graphs,
    }
}

pub fn actor_options(settings: &Settings) -> Options<'static> {
    let head = if settings.objective == Objective::Reward { Head::Score } else { Head::Language };
    options(head, settings.model.lora_rank, &settings.actor.learning, settings)
}

pub fn critic_options(settings: &Settings) -> Options<'static> {
    options(
        Head::Value,
        settings.critic.lora_rank.unwrap_or(settings.model.lora_rank),
        &settings.critic.learning,
        settings,
    )
}

/// For a command that trains nothing.
pub fn sampling_options(settings: &Settings) -> Options<'static> {
    Options { int8: settings.model.int8, ..Options::new(Head::Language, Training::Frozen) }
}

/// For a reference or a teacher. In `rlhf distill`, that is at work while the actor is, and so holds nothing.
pub fn frozen_options(offload: bool, settings: &Settings) -> Options<'static> {
    let hold = if settings.objective == Objective::Distill { Hold::Nothing } else { hold(&settings.actor.learning) };
    Options { offload, hold, ..Options::new(Head::Language, Training::Frozen) }
}

fn hold(learning: &Learning) -> Hold {
    match learning.hold {
        rlhf_settings::Hold::Auto | rlhf_settings::Hold::Nothing => Hold::Nothing,
        rlhf_settings::Hold::Gradients => Hold::Gradients,
        rlhf_settings::Hold::Weights => Hold::Weights,
    }
}

fn options(head: Head, rank: usize, learning: &Learning, Settings { model, seed, .. }: &Settings) -> Options<'static> {
    let training = match rank {
        0 => Training::Full,
        rank => {
            Training::Lora(Lora { rank, alpha: model.lora_alpha, targets: model.lora_targets.clone(), seed: *seed })
        }
    };
    let recompute = learning.recompute == Recompute::Set(true);
    let hold = hold(learning);
    Options { recompute, hold, offload: learning.param_offload, int8: model.int8, ..Options::new(head, training) }
}
