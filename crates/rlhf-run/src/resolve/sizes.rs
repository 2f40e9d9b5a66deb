//! Chooses the sizes that the user has left unset: the micro-batch, activation checkpointing, what FSDP keeps
//! unsharded, and the KV cache. Of the choices that fit in memory, it takes the one with the shortest predicted step.

use anyhow::Result;
use rlhf_core::Sharded;
use rlhf_dist::ProcessGroup;
use rlhf_settings::{DraftSettings, Hold, Recompute, Settings};
use rlhf_track::statistics::GB;

use crate::checkpoint::Manifest;
use crate::estimate::{self, MemoryEstimate, Rates, SimulatedBatch};
use crate::folder;
use crate::options::{DEFAULT_CACHE_GB, engine_config, saturating_micro_batch};
use crate::spec::{RunSpec, SourceKind};

/// The smallest micro-batch that is ever chosen, in tokens.
const MIN_TOKENS: usize = 256;
/// The smallest micro-batch that is accepted in order to keep gradients unsharded.
const MIN_TOKENS_TO_HOLD: usize = 2048;
/// The fraction by which the estimate may fall short of a micro-batch's real memory.
const MARGIN: f64 = 0.15;
/// The largest fraction of a GPU's memory for the decode buffers, which are never freed.
const MAX_DECODE_BUFFER_FRACTION: f64 = 0.02;
/// How much faster a choice must be predicted to be, to win over a preferred one. The prediction leaves out what a
/// small micro-batch loses in kernel launches and GEMM efficiency.
const MIN_SPEEDUP: f64 = 1.005;

#[derive(Clone, Copy)]
struct Choice {
    hold: Hold,
    max_tokens: usize,
    recomputes: bool,
}

struct Candidate {
    spec: RunSpec,
    memory: MemoryEstimate,
}

/// Makes a resumed run keep its micro-batch size and its `hold` setting (what FSDP keeps unsharded), even on a machine
/// where it would choose others. Both affect the order of floating-point sums. It also keeps the size of its adapter.
pub fn keep_stored_sizes(draft: &mut DraftSettings, world: ProcessGroup) -> Result<()> {
    let is_lora_experts_given = draft.is_given("model.lora_experts");
    let settings = &mut draft.settings;
    let stored = world.broadcast_from_leader(|| match folder::named(settings) {
        Some(run) => Ok(Manifest::read(&run)?.map(|manifest| manifest.identity)),
        None => Ok(None),
    })?;
    let Some(stored) = stored else { return Ok(()) };
    if !is_lora_experts_given && stored.settings.contains_key("model.lora_targets") {
        settings.model.lora_experts = stored.lora_experts();
    }
    for learning in [&mut settings.actor.learning, &mut settings.critic.learning] {
        learning.max_tokens = learning.max_tokens.or(stored.max_tokens());
        if learning.hold == Hold::Auto && stored.held_nothing() {
            learning.hold = Hold::Nothing;
        }
    }
    Ok(())
}

/// Like [`choose`], on ranks that must all choose alike though they may have different numbers of threads.
pub fn choose_on_ranks(spec: &RunSpec, batch: &SimulatedBatch, world: ProcessGroup) -> Result<RunSpec> {
    let max_tokens = world.broadcast_from_leader(|| Ok(saturating_micro_batch(spec.layout.hardware())))?;
    choose_up_to(max_tokens, spec, batch)
}

/// Returns the spec with every size set. If nothing fits, it has the preferred sizes, and the memory check refuses it.
pub fn choose(spec: &RunSpec, batch: &SimulatedBatch) -> Result<RunSpec> {
    choose_up_to(saturating_micro_batch(spec.layout.hardware()), spec, batch)
}

fn choose_up_to(max_tokens: usize, spec: &RunSpec, batch: &SimulatedBatch) -> Result<RunSpec> {
    let spec = &with_decode_batch_size(spec)?;
    let is_gpu = spec.layout.is_gpu();
    // The CPU's choices are listed fastest first, unless the KV cache must share memory with training.
    let first_that_fits_is_fastest = !is_gpu && spec.source() != SourceKind::Asynchronous;
    let choices = if is_gpu { gpu_choices(spec, max_tokens) } else { cpu_choices(spec, max_tokens) };
    let mut candidates = Vec::new();
    for choice in choices {
        let spec = with_kv_cache_size(&with_choice(spec, choice))?;
        let memory = estimate::memory(&spec)?;
        let fits = memory.fits_with(MARGIN);
        candidates.push(Candidate { spec, memory });
        if fits && first_that_fits_is_fastest {
            break;
        }
    }

    let fitting_with = |margin: f64| -> Vec<&RunSpec> {
        let fitting = candidates.iter().filter(|candidate| candidate.memory.fits_with(margin));
        fitting.map(|candidate| &candidate.spec).collect()
    };
    let mut fitting = fitting_with(MARGIN);
    if fitting.is_empty() {
        fitting = fitting_with(0.0);
    }
    // The best choice for each micro-batch size is found first. A resumed run keeps its micro-batch size, and so makes
    // the same choice.
    let micro_batch = |spec: &RunSpec| spec.settings.actor.learning.max_tokens;
    let mut best_of_each_size = Vec::new();
    for same_size in fitting.chunk_by(|a, b| micro_batch(a) == micro_batch(b)) {
        best_of_each_size.extend(fastest(same_size, batch)?);
    }
    Ok(fastest(&best_of_each_size, batch)?.unwrap_or(&candidates[0].spec).clone())
}

/// Returns the first spec whose predicted time is close to the shortest.
fn fastest<'a>(specs: &[&'a RunSpec], batch: &SimulatedBatch) -> Result<Option<&'a RunSpec>> {
    if specs.len() < 2 {
        return Ok(specs.first().copied());
    }
    let mut seconds = Vec::new();
    for spec in specs {
        seconds.push(estimate::step_time(spec, batch, Rates::typical(spec.layout.hardware()))?.seconds());
    }
    let shortest = seconds.iter().copied().fold(f64::INFINITY, f64::min);
    Ok(seconds.iter().position(|&own| own <= shortest * MIN_SPEEDUP).map(|index| specs[index]))
}

/// Whatever the user has set stays as it is.
fn with_choice(spec: &RunSpec, choice: Choice) -> RunSpec {
    let mut settings = Settings::clone(&spec.settings);
    for learning in [&mut settings.actor.learning, &mut settings.critic.learning] {
        learning.max_tokens.get_or_insert(choice.max_tokens);
        if learning.recompute == Recompute::Auto {
            learning.recompute = Recompute::Set(choice.recomputes);
        }
        if learning.hold == Hold::Auto {
            learning.hold = choice.hold;
        }
    }
    spec.with_settings(settings)
}

/// Lists every combination, in order of preference: large micro-batches first, and then the least other memory.
fn gpu_choices(spec: &RunSpec, largest: usize) -> Vec<Choice> {
    let plan = spec.layout.plan;
    let holds: &[Hold] = match plan.sharded {
        Sharded::Parameters if plan.gather_for_sampling => &[Hold::Nothing, Hold::Gradients, Hold::Weights],
        Sharded::Parameters | Sharded::Gradients => &[Hold::Nothing, Hold::Gradients],
        _ => &[Hold::Auto],
    };
    // A micro-batch holds at least one sequence, so a limit under half of the longest saves no more memory.
    let smallest = (spec.data.longest_sequence / 2 + 1).clamp(MIN_TOKENS, largest);
    let mut choices = Vec::new();
    for max_tokens in halvings(largest, smallest) {
        for &hold in holds {
            choices.extend([false, true].map(|recomputes| Choice { hold, max_tokens, recomputes }));
        }
    }
    choices
}

/// Activation checkpointing is tried before a smaller micro-batch, because it leaves the results bitwise identical.
fn cpu_choices(spec: &RunSpec, largest: usize) -> Vec<Choice> {
    let mut choices = Vec::new();
    let mut add_sizes = |hold: Hold, smallest: usize| {
        // A 4-bit base is chosen only to save memory, and the activations would take more than it does.
        if !spec.settings.model.int4 {
            choices.push(Choice { hold, max_tokens: largest, recomputes: false });
        }
        choices.extend(halvings(largest, smallest).map(|max_tokens| Choice { hold, max_tokens, recomputes: true }));
    };
    if spec.layout.shards_span_nodes() && spec.settings.actor.learning.hold == Hold::Auto {
        let plan = spec.layout.plan;
        if plan.sharded == Sharded::Parameters && plan.gather_for_sampling {
            add_sizes(Hold::Weights, MIN_TOKENS_TO_HOLD.min(largest));
        }
        add_sizes(Hold::Gradients, MIN_TOKENS_TO_HOLD.min(largest));
        add_sizes(Hold::Nothing, MIN_TOKENS);
    } else {
        // Within a node communication is fast, so memory is better spent on micro-batches than on unsharded copies.
        add_sizes(Hold::Auto, MIN_TOKENS);
    }
    choices
}

fn halvings(largest: usize, smallest: usize) -> impl Iterator<Item = usize> {
    (0..).map(move |times| largest >> times).take_while(move |&tokens| tokens >= smallest)
}

/// On a GPU, limits `rollout.max_sequences` so that the decode buffers stay small.
fn with_decode_batch_size(spec: &RunSpec) -> Result<RunSpec> {
    let mut settings = Settings::clone(&spec.settings);
    if let Some(gpu_bytes) = spec.layout.hardware().gpu_bytes
        && spec.data.needs_sampling()
        && settings.rollout.max_sequences.is_none()
    {
        let buffer_bytes = (gpu_bytes as f64 * MAX_DECODE_BUFFER_FRACTION) as u64;
        let affordable = (buffer_bytes / estimate::actor_footprint(spec)?.decode_per_sequence) as usize;
        let default = engine_config(&settings, spec.layout.hardware()).limits.sequences;
        settings.rollout.max_sequences = Some((affordable / 128 * 128).clamp(128, default));
    }
    Ok(spec.with_settings(settings))
}

/// A GPU's KV cache takes most of the free memory. The CPU shares its memory with other programs, so its cache takes
/// what training needs anyway, and at least [`DEFAULT_CACHE_GB`].
fn with_kv_cache_size(spec: &RunSpec) -> Result<RunSpec> {
    let gpu_bytes = spec.layout.hardware().gpu_bytes;
    let rollout = &spec.settings.rollout;
    let given = if gpu_bytes.is_some() { rollout.gpu_memory_utilization } else { rollout.cache_gb };
    if !spec.data.needs_sampling() || given.is_some() {
        return Ok(spec.clone());
    }
    let with_size = |size: f64| {
        let mut settings = Settings::clone(&spec.settings);
        match gpu_bytes {
            Some(_) => settings.rollout.gpu_memory_utilization = Some(size),
            None => settings.rollout.cache_gb = Some(size),
        }
        spec.with_settings(settings)
    };
    let bounds = estimate::memory(&with_size(f64::MAX))?.cache_bounds(MARGIN);
    // The size is rounded down to coarse steps, so that a little more or less free memory changes nothing.
    let rounded = |bytes: f64, unit: f64, steps_per_unit: f64| {
        let least = ((bounds.one_response as f64 / unit * 1e3).floor() + 1.0) / 1e3;
        ((bytes / unit * steps_per_unit).floor() / steps_per_unit).max(least)
    };
    if let Some(gpu_bytes) = gpu_bytes {
        return Ok(with_size(rounded(bounds.largest as f64, gpu_bytes as f64, 20.0).min(1.0)));
    }
    let smallest = with_size(rounded(0.0, GB, 10.0));
    let within_training_peak = estimate::memory(&smallest)?.cache_bounds(MARGIN).within_training_peak;
    let bytes = (within_training_peak as f64).max(DEFAULT_CACHE_GB * GB).min(bounds.largest as f64);
    Ok(with_size(rounded(bytes, GB, 10.0)))
}
