//! Times the phases of a step, names them to a profiler, and reports the step's speed and memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use rlhf_dist::Group;
use rlhf_model::Kernels;
use rlhf_track::Metrics;
use rlhf_track::statistics::GB;

use crate::memory;
use crate::trajectory::Trajectory;

pub struct Clock {
    kernels: Arc<dyn Kernels>,
    started: Instant,
    current: Option<(&'static str, Instant)>,
    laps: BTreeMap<&'static str, f64>,
}

impl Clock {
    pub fn start(kernels: Arc<dyn Kernels>) -> Self {
        Self { kernels, started: Instant::now(), current: None, laps: BTreeMap::new() }
    }

    /// Ends the last phase and starts this one, which may come round again.
    pub fn enter(&mut self, phase: &'static str) -> Result<()> {
        self.switch(Some(phase))
    }

    pub fn leave(&mut self) -> Result<()> {
        self.switch(None)
    }

    fn switch(&mut self, next: Option<&'static str>) -> Result<()> {
        if let Some(gpu) = self.kernels.gpu() {
            gpu.synchronize()?;
            gpu.mark(next);
        }
        if let Some((phase, since)) = std::mem::replace(&mut self.current, next.map(|next| (next, Instant::now()))) {
            *self.laps.entry(phase).or_default() += since.elapsed().as_secs_f64();
        }
        Ok(())
    }

    /// `flops` are this rank's.
    pub fn report(self, batch: &[Trajectory], flops: u64, world: Group, metrics: &mut Metrics) -> Result<()> {
        let seconds = self.started.elapsed().as_secs_f64();
        let response_tokens = batch.iter().map(Trajectory::length).sum::<usize>() as f64;
        let tokens = response_tokens + batch.iter().map(|t| t.example.prompt.len()).sum::<usize>() as f64;
        for (phase, seconds) in self.laps {
            metrics.set(format!("timing_s/{phase}"), seconds);
            metrics.set(
                format!("timing_per_token_ms/{phase}"),
                1e3 * seconds / if phase == "gen" { response_tokens } else { tokens },
            );
        }
        metrics.set("timing_s/step", seconds);
        metrics.set("perf/time_per_step", seconds);
        metrics.set("perf/total_num_tokens", tokens);
        let on_gpu = self.kernels.gpu().map(|gpu| gpu.memory()).transpose()?;
        for (name, bytes) in [
            ("perf/cpu_memory_used_gb", memory::resident()),
            ("perf/max_memory_allocated_gb", on_gpu.as_ref().map(|memory| memory.peak_used)),
            ("perf/max_memory_reserved_gb", on_gpu.as_ref().map(|memory| memory.peak_reserved)),
        ] {
            if let Some(most) = world.exchange(bytes)?.into_iter().flatten().max() {
                metrics.set(name, most as f64 / GB);
            }
        }
        metrics.set("perf/throughput", tokens / seconds / world.size() as f64);
        metrics.set("perf/flops_per_second", world.exchange(flops)?.into_iter().sum::<u64>() as f64 / seconds);
        Ok(())
    }
}
