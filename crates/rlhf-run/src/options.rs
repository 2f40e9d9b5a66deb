//! Converts the settings into the options that `rlhf-model` takes. Loading and estimating both go through here.

use rlhf_kernels::Quantization;
use rlhf_model::{BatchLimits, EngineConfig, Hardware, Head, Hold, Lora, ModelOptions, Sampling, Training};
use rlhf_settings::{Learning, Objective, Recompute, Settings, Speculate};
use rlhf_track::statistics::GB;

use crate::spec::Role;

/// The size of the CPU's KV cache where none has been chosen.
pub(crate) const DEFAULT_CACHE_GB: f64 = 2.0;
/// The default size of a GPU's KV cache, as a fraction of its memory. The engine never takes more than is free.
const DEFAULT_GPU_UTILIZATION: f64 = 0.9;

/// Returns the tokens in a micro-batch beyond which the GEMMs run no faster.
pub(crate) fn saturating_micro_batch(hardware: Hardware) -> usize {
    if hardware.is_gpu() { 16_384 } else { (256 * rayon::current_num_threads()).clamp(1024, 4096) }
}

pub(crate) fn micro_batch_limits(learning: &Learning, settings: &Settings, hardware: Hardware) -> BatchLimits {
    BatchLimits {
        tokens: learning.max_tokens.unwrap_or(saturating_micro_batch(hardware)),
        sequences: learning.micro_batch_size.unwrap_or(usize::MAX),
        share_prefixes: settings.model.share_prefixes,
    }
}

/// Returns the engine's config for training rollouts. The caller adds the end tokens.
pub fn engine_config(settings: &Settings, hardware: Hardware) -> EngineConfig {
    let rollout = &settings.rollout;
    let sequences = rollout.max_sequences.unwrap_or(if hardware.is_gpu() { 1024 } else { 128 });
    let cache_bytes = match hardware.gpu_bytes {
        Some(gpu_bytes) => rollout.gpu_memory_utilization.unwrap_or(DEFAULT_GPU_UTILIZATION) * gpu_bytes as f64,
        None => rollout.cache_gb.unwrap_or(DEFAULT_CACHE_GB) * GB,
    };
    EngineConfig {
        sampling: Sampling {
            temperature: rollout.temperature as f32,
            top_k: rollout.top_k,
            top_p: rollout.top_p as f32,
        },
        max_new_tokens: settings.data.max_response_length,
        end_tokens: Vec::new(),
        limits: BatchLimits { sequences, ..micro_batch_limits(&settings.actor.learning, settings, hardware) },
        cache_bytes: cache_bytes as usize,
        graphs: hardware.is_gpu() && settings.gpu.graphs,
        speculate: rollout.speculate == Speculate::Auto,
    }
}

/// Returns the options of a model in a training run.
pub(crate) fn model_options(role: Role, settings: &Settings) -> ModelOptions<'static> {
    match role {
        Role::Actor if settings.objective == Objective::Reward => trained_options(role, Head::Score, settings),
        Role::Actor => trained_options(role, Head::Language, settings),
        Role::Critic => trained_options(role, Head::Value, settings),
        Role::Reference => frozen_options(settings.reference.param_offload, settings),
        Role::Teacher => frozen_options(settings.teacher.param_offload, settings),
    }
}

/// Returns the options of the model in a command that trains nothing.
pub(crate) fn inference_options(settings: &Settings) -> ModelOptions<'static> {
    ModelOptions { quantization: quantization(settings), ..ModelOptions::new(Head::Language, Training::Frozen) }
}

/// Returns the format of the frozen base model's matrices, if they are quantized.
fn quantization(settings: &Settings) -> Option<Quantization> {
    match (settings.model.int4, settings.model.int8) {
        (true, _) => Some(Quantization::Int4),
        (_, true) => Some(Quantization::Int8),
        _ => None,
    }
}

/// Whether a model in this role, if it starts from the actor's files, uses the actor's frozen weights. The reference
/// policy and the critic then share a quantized base, but a teacher must be the model that its files hold.
pub(crate) fn may_share_base(role: Role, settings: &Settings) -> bool {
    role != Role::Teacher || quantization(settings).is_none()
}

/// Returns a trained model's LoRA rank, which is 0 if it has no adapters.
pub(crate) fn lora_rank(role: Role, settings: &Settings) -> usize {
    if role == Role::Critic { settings.critic_lora_rank() } else { settings.model.lora_rank }
}

fn trained_options(role: Role, head: Head, settings: &Settings) -> ModelOptions<'static> {
    let model = &settings.model;
    let training = match lora_rank(role, settings) {
        0 => Training::Full,
        rank => Training::Lora(Lora {
            adapts_experts: model.lora_experts == Some(true),
            modules_to_save: model.modules_to_save.clone(),
            ..Lora::new(rank, model.lora_alpha, model.lora_targets.clone(), settings.seed)
        }),
    };
    let learning = role.learning(settings);
    ModelOptions {
        recompute: learning.recompute == Recompute::Set(true),
        hold: hold(learning),
        offload: learning.param_offload,
        quantization: quantization(settings),
        ..ModelOptions::new(head, training)
    }
}

fn frozen_options(offload: bool, settings: &Settings) -> ModelOptions<'static> {
    // In `rlhf distill` the teacher runs during the actor's updates, so there is no room to keep its weights gathered.
    let hold = if settings.objective == Objective::Distill { Hold::Nothing } else { hold(&settings.actor.learning) };
    ModelOptions { offload, hold, ..ModelOptions::new(Head::Language, Training::Frozen) }
}

fn hold(learning: &Learning) -> Hold {
    match learning.hold {
        rlhf_settings::Hold::Auto | rlhf_settings::Hold::Nothing => Hold::Nothing,
        rlhf_settings::Hold::Gradients => Hold::Gradients,
        rlhf_settings::Hold::Weights => Hold::Weights,
    }
}
