//! `rlhf doctor --time`: times each kernel and a whole decode step, and compares them with the device's roofline.

use std::sync::Arc;

use anyhow::{Context, Result};
use rlhf_kernels::check::{self, FallbackKernels, Timing, TimingSink};
use rlhf_model::{Footprint, Hardware, Head, Model, ModelConfig, ModelOptions, ModelUse, Training};

use super::protocol::OutputLine;
use super::tasks::DoctorWorker;
use rlhf_run::device;

/// The size of the KV cache for timing on the CPU.
const HOST_CACHE_BYTES: u64 = 2 << 30;

/// The size of a decode step to time.
#[derive(Clone, Copy)]
pub struct DecodeSize {
    sequences: usize,
    context: usize,
}

/// Parses `SEQUENCESxCONTEXT`, such as `256x512`.
pub fn parse_decode_size(text: &str) -> Result<DecodeSize> {
    let count = |text: &str| text.parse().ok().filter(|count| (1..=1 << 20).contains(count));
    let parse = || {
        let (sequences, context) = text.split_once('x')?;
        Some(DecodeSize { sequences: count(sequences)?, context: count(context)? })
    };
    parse().context("it must be sequences and their context, as in 256x512")
}

/// A device's peak FLOP/s and memory bandwidth in bytes per second, where they are known.
#[derive(Clone, Copy)]
struct Roofline {
    flops: Option<f64>,
    bandwidth: Option<f64>,
}

impl Roofline {
    /// Formats a row of the table: the measured time, the roofline's minimum time, and the achieved rates.
    fn line(self, name: &str, Timing { seconds, flops, bytes }: Timing, note: &str) -> OutputLine {
        let min_seconds = self.bandwidth.map(|rate| (bytes / rate).max(self.flops.map_or(0.0, |peak| flops / peak)));
        let limit = min_seconds.map_or(format!("{:>12}{:>8}", "-", "-"), |min_seconds| {
            format!("{:>12.1}{:>7.0}%", min_seconds * 1e6, 100.0 * min_seconds / seconds)
        });
        let tflops = flops / seconds / 1e12;
        let gb = bytes / seconds / 1e9;
        OutputLine::note(format!("  {name:<26}{:>12.1}{limit}{tflops:>10.2}{gb:>9.1}{note}", seconds * 1e6))
    }
}

struct RooflineReporter<'a, 'b> {
    worker: &'a mut DoctorWorker<'b>,
    roofline: Roofline,
}

impl TimingSink for RooflineReporter<'_, '_> {
    fn offer(&mut self, operation: &str, variant: &str, measure: &dyn Fn() -> Result<Timing>) -> Result<()> {
        let name = format!("{operation} {variant}");
        let roofline = self.roofline;
        self.worker.task(operation, name.trim_end(), || Ok(vec![roofline.line(&name, measure()?, "")]))
    }
}

pub fn run(worker: &mut DoctorWorker, config: &ModelConfig) -> Result<()> {
    let kernels = worker.kernels.clone();
    let roofline = Roofline {
        flops: device::peak_flops(&*kernels, &Default::default()),
        bandwidth: kernels.gpu().and_then(|gpu| gpu.description().bandwidth),
    };
    let header = format!("  {:<26}{:>12}{:>12}{:>8}{:>10}{:>9}", "", "µs", "limit, µs", "of it", "TFLOP/s", "GB/s");
    let rate = |rate: Option<f64>, unit: f64| rate.map_or("unknown".into(), |rate| format!("{:.0}", rate / unit));
    let rates = format!("{} TFLOP/s, {} GB/s", rate(roofline.flops, 1e12), rate(roofline.bandwidth, 1e9));
    worker.note(format!("\nThe device's limits: {rates}"))?;

    let default_tokens = if kernels.gpu().is_some() { 8192 } else { 512 };
    let tokens = worker.arguments.tokens.map_or(default_tokens, |tokens| tokens.get() as usize);
    worker.note(format!("\nKernels, in a pass of {tokens} tokens\n{header}"))?;
    check::time(&*kernels, config.shape(), tokens, &mut RooflineReporter { worker, roofline })?;

    if worker.wants("decode") {
        worker.note(format!("\nDecoding steps, as sequences x context\n{header}"))?;
        time_decoding(worker, config, roofline)?;
    }
    Ok(())
}

fn time_decoding(worker: &mut DoctorWorker, config: &ModelConfig, roofline: Roofline) -> Result<()> {
    let mut sizes = worker.arguments.decode.clone();
    if sizes.is_empty() && worker.kernels.gpu().is_some() {
        for sequences in [8, 256, 1024] {
            sizes.extend([512, 8192].map(|context| DecodeSize { sequences, context }));
        }
    } else if sizes.is_empty() {
        sizes.push(DecodeSize { sequences: 8, context: 512 });
    }
    let used = config.operations(ModelUse { samples: true, ..ModelUse::default() })?;
    let unusable = worker.assignment.broken.iter().chain(&worker.arguments.skip);
    let replaced = Vec::from_iter(unusable.filter(|name| used.contains(name.as_str())).cloned());
    let replacement_note =
        if replaced.is_empty() { String::new() } else { format!("  with the reference for {}", replaced.join(", ")) };
    let mut kernels = worker.kernels.clone();
    if !replaced.is_empty() {
        kernels = Arc::new(FallbackKernels::new(kernels, replaced));
    }

    let options = ModelOptions { kernels: kernels.clone(), ..ModelOptions::new(Head::Language, Training::Frozen) };
    let footprint = Footprint::on(Hardware::of(&*kernels), config, &options)?;
    let model = Model::random(config.clone(), options, 0)?;
    let weights = Footprint::active_parameters(config)? as f64;
    for DecodeSize { sequences, context } in sizes {
        let name = format!("decode {sequences}x{context}");
        if context > config.context {
            worker.note(format!("  {name} is past the model's context of {}", config.context))?;
            continue;
        }
        // Each size is its own operation, so that a failure at one size does not skip the others.
        worker.task_if(true, &name, &name, || {
            let free = match kernels.gpu() {
                Some(gpu) => gpu.memory()?.free / 10 * 8,
                None => HOST_CACHE_BYTES,
            };
            let max_cache_tokens = (free / footprint.cache.bytes_per_token().max(1)) as usize;
            let cached = sequences * context;
            let attention = 4 * cached * config.layers * config.heads.query_width();
            let weight_bytes = weights * kernels.precision().size_in_bytes() as f64;
            let timing = Timing {
                seconds: model.time_decode_step(sequences, context, max_cache_tokens)?,
                flops: 2.0 * weights * sequences as f64 + attention as f64,
                bytes: weight_bytes + footprint.cache.bytes(cached, sequences) as f64,
            };
            let note = if cached > max_cache_tokens { "  with some pages shared, since not all fit" } else { "" };
            Ok(vec![roofline.line(&name, timing, &format!("{note}{replacement_note}"))])
        })?;
    }
    Ok(())
}
