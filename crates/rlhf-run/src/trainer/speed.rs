//! A step's speed and memory.

use std::time::Instant;

use anyhow::Result;
use rlhf_data::Batch;
use rlhf_model::Cluster;
use rlhf_track::StepContext;
use rlhf_track::statistics::GB;

use crate::host_memory;

/// Synchronises with the GPU, so that each phase is charged its own time, and opens the next phase's NVTX range.
pub fn mark_phase(cluster: &Cluster, phase: Option<&'static str>) -> Result<()> {
    if let Some(gpu) = cluster.kernels.gpu() {
        gpu.synchronize()?;
        gpu.mark_phase(phase);
    }
    Ok(())
}

/// Adds the `timing*` and `perf/*` metrics. `flops` counts this rank's work in the step.
pub fn add_metrics(
    batch: &Batch,
    started: Instant,
    flops: u64,
    cluster: &Cluster,
    step: &mut StepContext,
) -> Result<()> {
    let seconds = started.elapsed().as_secs_f64();
    let world = cluster.ranks.world;
    let metrics = &mut step.metrics;
    let response_tokens = batch.episodes.iter().map(|each| each.tokens.len()).sum::<usize>() as f64;
    let tokens = response_tokens + batch.episodes.iter().map(|each| each.example.prompt.len()).sum::<usize>() as f64;
    for (&phase, &seconds) in &step.phases {
        metrics.set(format!("timing_s/{phase}"), seconds);
        let phase_tokens = if phase == "gen" { response_tokens } else { tokens };
        metrics.set(format!("timing_per_token_ms/{phase}"), 1e3 * seconds / phase_tokens);
    }
    metrics.set("timing_s/step", seconds);
    metrics.set("perf/time_per_step", seconds);
    metrics.set("perf/total_num_tokens", tokens);
    let on_gpu = cluster.kernels.gpu().map(|gpu| gpu.memory()).transpose()?;
    for (name, bytes) in [
        ("perf/cpu_memory_used_gb", host_memory::resident()),
        ("perf/max_memory_allocated_gb", on_gpu.as_ref().map(|memory| memory.peak_used)),
        ("perf/max_memory_reserved_gb", on_gpu.as_ref().map(|memory| memory.peak_reserved)),
    ] {
        if let Some(most) = world.all_gather_object(bytes)?.into_iter().flatten().max() {
            metrics.set(name, most as f64 / GB);
        }
    }
    metrics.set("perf/throughput", tokens / seconds / world.size() as f64);
    metrics.set("perf/flops_per_second", world.all_gather_object(flops)?.into_iter().sum::<u64>() as f64 / seconds);
    Ok(())
}
