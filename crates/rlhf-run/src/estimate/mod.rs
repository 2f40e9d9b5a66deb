//! Predicts a run's memory, traffic and time from its [`RunSpec`]. Nothing here loads weights or talks to other ranks.

mod batch;
mod ledger;
mod memory;
mod remedies;
mod time;

use anyhow::{Result, ensure};
use rlhf_core::Sharded;
use rlhf_model::{Footprint, MicroBatchSize};
use rlhf_settings::{Hold, Learning, Objective, Recompute};

pub(crate) use self::batch::{BatchShape, SimulatedBatch};
pub use self::ledger::{Ledger, Rates};
pub use self::memory::MemoryEstimate;
use self::memory::{ModelLoad, SamplingLoad};
pub use self::remedies::{check_fits, check_fits_here};
pub(crate) use self::time::step_time;
use crate::job::{Job, SamplingJob};
use crate::options::{engine_config, inference_options, may_share_base, micro_batch_limits, model_options};
use crate::spec::{PromptBatch, Role, RunSpec, SourceKind};

/// Estimates one rank's memory over a training run.
pub fn memory(spec: &RunSpec) -> Result<MemoryEstimate> {
    let settings = &spec.settings;
    let lag = if spec.source() == SourceKind::Asynchronous { settings.rollout.lag } else { 0 };
    spec.layout.check_lag(lag, &spec.models.actor)?;
    check_sequence_parallelism(spec)?;

    let mut memory = MemoryEstimate::new(spec.layout, settings.guard.rollback);
    let micro_batch_of = |tokens| MicroBatchSize { tokens, longest: spec.data.longest_sequence };
    for (role, config) in spec.decoders() {
        let learning = role.learning(settings);
        let has_actors_base = spec.models.auxiliary.get(role).is_some_and(|model| model.has_actors_base);
        memory.add_model(ModelLoad {
            config,
            options: &model_options(role, settings),
            shares_frozen_weights: has_actors_base && settings.model.lora_rank > 0 && may_share_base(role, settings),
            offloads_optimizer: learning.optimizer_offload,
            micro_batch: micro_batch_of(micro_batches(spec, learning.mini_batch_size, learning).tokens),
        })?;
    }
    let actor = &settings.actor.learning;
    if let Some(reward) = &spec.models.reward {
        memory.add_reward_model(reward, micro_batch_of(micro_batches(spec, settings.data.batch_size, actor).tokens))?;
    }
    if let Some(teacher) = &spec.models.auxiliary.teacher
        && settings.objective == Objective::Distill
    {
        let MicroBatches { count, tokens } = micro_batches(spec, actor.mini_batch_size, actor);
        memory.add_distillation(&teacher.config, count * tokens, tokens);
    }

    let responses = settings.data.batch_size * spec.responses_per_row();
    if spec.data.is_offline {
        memory.add_batch(responses, spec.data.mean_sequence);
        if spec.models.auxiliary.reference.is_some() {
            memory.add_reference_cache();
        }
    } else {
        memory.add_batch(responses, settings.data.max_response_length);
        if settings.has_task() {
            let episodes = responses.div_ceil(spec.layout.groups().data_parallel().size());
            memory.add_episodes(episodes.min(settings.rollout.max_episodes));
        }
    }

    let config = &spec.models.actor;
    let options = &model_options(Role::Actor, settings);
    let engine = &engine_config(settings, spec.layout.hardware());
    if !spec.data.is_offline {
        let prompts = PromptBatch { count: settings.data.batch_size, longest: spec.data.longest_prompt };
        memory.add_sampling(SamplingLoad { config, options, engine, prompts, n: settings.rollout.n, lag })?;
    }
    if let Some(prompts) = spec.data.validation_prompts {
        memory.add_sampling(SamplingLoad { config, options, engine, prompts, n: settings.val.n, lag: 0 })?;
    }
    Ok(memory)
}

fn check_sequence_parallelism(spec: &RunSpec) -> Result<()> {
    if spec.layout.plan.sequence_ranks == 1 {
        return Ok(());
    }
    for (role, config) in spec.decoders() {
        ensure!(
            !config.is_recurrent(),
            "ulysses cannot divide a sequence among ranks in a {} model, whose recurrent layers read it in order; \
             leave that plugin out",
            config.model_type()
        );
        ensure!(
            role.learning(&spec.settings).router_loss_coef == 0.0 || config.routers == 0,
            "the balancing loss needs whole sequences, and ulysses divides them; leave that plugin out, or \
             actor.router_loss_coef and critic.router_loss_coef at 0"
        );
    }
    Ok(())
}

struct MicroBatches {
    /// The number of micro-batches that each data-parallel worker runs.
    count: usize,
    /// The most tokens that one of them puts on a rank.
    tokens: usize,
}

/// Estimates from mean lengths how the sequences of `rows` prompts, or stored rows, are split into micro-batches.
fn micro_batches(spec: &RunSpec, rows: usize, learning: &Learning) -> MicroBatches {
    let limits = micro_batch_limits(learning, &spec.settings, spec.layout.hardware());
    let n = spec.responses_per_row();
    let sequences = (rows * n).div_ceil(spec.layout.groups().workers().size());
    let mut mean = spec.data.mean_sequence;
    if limits.share_prefixes {
        // A group's prompt is computed once.
        let sharing = n.min(sequences).min(limits.sequences);
        let mean_prompt = mean.saturating_sub(spec.settings.data.max_response_length);
        mean -= mean_prompt * (sharing - 1) / sharing;
    }
    let longest = spec.data.longest_sequence;
    let fullest = longest + mean * (limits.sequences.min(sequences) - 1);
    let tokens = limits.tokens.min(fullest).max(longest);
    MicroBatches {
        count: (sequences * mean).div_ceil(tokens),
        tokens: tokens.div_ceil(spec.layout.plan.sequence_ranks),
    }
}

/// Refuses a `rollout` or `eval` that does not fit in memory.
pub(crate) fn check_sampling_fits(sampling: &SamplingJob) -> Result<()> {
    let SamplingJob { job, data, rewards, responses_per_prompt } = sampling;
    let engine = &engine_config(&job.settings, job.layout.hardware());
    let micro_batch = MicroBatchSize { tokens: engine.limits.tokens, longest: data.longest_sequence() };
    let mut memory = inference_memory(job, micro_batch)?;
    if let Some(model) = rewards.reward_model() {
        memory.add_reward_model(&model.config, micro_batch)?;
    }
    memory.add_sampling(SamplingLoad {
        config: &job.actor.config,
        options: &inference_options(&job.settings),
        engine,
        prompts: PromptBatch { count: data.chunk_size(), longest: data.longest_prompt() },
        n: *responses_per_prompt,
        lag: 0,
    })?;
    memory.require_fit(&[])
}

/// Refuses to serve a model that does not fit in memory. The KV cache is not counted.
pub(crate) fn check_serving_fits(job: &Job, longest_sequence: usize) -> Result<()> {
    let tokens = engine_config(&job.settings, job.layout.hardware()).limits.tokens;
    inference_memory(job, MicroBatchSize { tokens, longest: longest_sequence.min(tokens) })?.require_fit(&[])
}

fn inference_memory(job: &Job, micro_batch: MicroBatchSize) -> Result<MemoryEstimate> {
    let mut memory = MemoryEstimate::new(job.layout, false);
    memory.add_model(ModelLoad {
        config: &job.actor.config,
        options: &inference_options(&job.settings),
        shares_frozen_weights: false,
        offloads_optimizer: false,
        micro_batch,
    })?;
    Ok(memory)
}

pub(crate) fn actor_footprint(spec: &RunSpec) -> Result<Footprint> {
    let partition = spec.layout.partition(&spec.models.actor)?;
    Footprint::on(spec.layout.hardware(), &partition, &model_options(Role::Actor, &spec.settings))
}

/// Returns the line that gives a run's sizes, written as the settings that would fix them.
pub fn describe_sizes(spec: &RunSpec) -> Result<String> {
    let mut sizes = Vec::new();
    for (role, learning) in spec.learners() {
        let name = role.name();
        if let Some(tokens) = learning.max_tokens {
            sizes.push(format!("{name}.max_tokens={tokens}"));
        }
        sizes.push(format!("{name}.recompute={}", learning.recompute == Recompute::Set(true)));
        if learning.hold != Hold::Auto && spec.layout.plan.sharded >= Sharded::Gradients {
            sizes.push(format!("{name}.hold={:?}", learning.hold).to_lowercase());
        }
    }
    if spec.data.needs_sampling() {
        let rollout = &spec.settings.rollout;
        let engine = engine_config(&spec.settings, spec.layout.hardware());
        sizes.push(format!("rollout.max_sequences={}", engine.limits.sequences));
        let cache = if spec.layout.is_gpu() {
            rollout.gpu_memory_utilization.map(|fraction| format!("rollout.gpu_memory_utilization={fraction}"))
        } else {
            rollout.cache_gb.map(|gb| format!("rollout.cache_gb={gb}"))
        };
        if let Some(cache) = cache {
            sizes.push(cache);
            // A model with only recurrent layers caches nothing for each token.
            if let Some(tokens) =
                (engine.cache_bytes as u64).checked_div(actor_footprint(spec)?.cache.bytes_per_token())
            {
                sizes.push(format!("(up to {tokens} tokens)"));
            }
        }
    }
    Ok(format!("sizes: {}", sizes.join(" ")))
}
