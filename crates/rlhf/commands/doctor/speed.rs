//! `rlhf doctor --time`: how long each kernel and a whole decoding step take, beside the least that the device allows.

use std::sync::Arc;

use anyhow::{Context, Result};
use rlhf_kernels::check::{self, Guarded, Timing, Timings};
use rlhf_model::{Config, Footprint, Hardware, Head, Model, ModelUse, Options, Training};

use super::report::Line;
use super::worker::Worker;
use crate::plan::device;

/// Of a cache on the CPU.
const HOST_CACHE_BYTES: u64 = 2 << 30;

/// `SEQUENCESxCONTEXT`
pub fn parse_step(text: &str) -> Result<[usize; 2]> {
    let count = |text: &str| text.parse().ok().filter(|count| (1..=1 << 20).contains(count));
    let sizes = text.split_once('x').and_then(|(sequences, context)| Some([count(sequences)?, count(context)?]));
    sizes.context("it must be sequences and their context, as in 256x512")
}

/// The most that a device allows, where that is known.
#[derive(Clone, Copy)]
struct Limits {
    flops: Option<f64>,
    bandwidth: Option<f64>,
}

impl Limits {
    fn line(self, name: &str, Timing { seconds, flops, bytes }: Timing, note: &str) -> Line {
        let least = self.bandwidth.map(|rate| (bytes / rate).max(self.flops.map_or(0.0, |peak| flops / peak)));
        let limit = least.map_or(format!("{:>12}{:>8}", "-", "-"), |least| {
            format!("{:>12.1}{:>7.0}%", least * 1e6, 100.0 * least / seconds)
        });
        let tflops = flops / seconds / 1e12;
        let gb = bytes / seconds / 1e9;
        Line::note(format!("  {name:<26}{:>12.1}{limit}{tflops:>10.2}{gb:>9.1}{note}", seconds * 1e6))
    }
}

struct Timer<'a, 'b> {
    worker: &'a mut Worker<'b>,
    limits: Limits,
}

impl Timings for Timer<'_, '_> {
    fn offer(&mut self, operation: &str, variant: &str, measure: &dyn Fn() -> Result<Timing>) -> Result<()> {
        let name = format!("{operation} {variant}");
        let limits = self.limits;
        self.worker.task(operation, name.trim_end(), || Ok(vec![limits.line(&name, measure()?, "")]))
    }
}

pub fn run(worker: &mut Worker, config: &Config) -> Result<()> {
    let kernels = worker.kernels.clone();
    let limits = Limits {
        flops: device::peak_flops(&*kernels, &Default::default()),
        bandwidth: kernels.gpu().and_then(|gpu| gpu.description().bandwidth),
    };
    let header = format!("  {:<26}{:>12}{:>12}{:>8}{:>10}{:>9}", "", "µs", "limit, µs", "of it", "TFLOP/s", "GB/s");
    let rate = |rate: Option<f64>, unit: f64| rate.map_or("unknown".into(), |rate| format!("{:.0}", rate / unit));
    let rates = format!("{} TFLOP/s, {} GB/s", rate(limits.flops, 1e12), rate(limits.bandwidth, 1e9));
    worker.note(format!("\nThe device's limits: {rates}"))?;

    let usual_tokens = if kernels.gpu().is_some() { 8192 } else { 512 };
    let tokens = worker.arguments.tokens.map_or(usual_tokens, |tokens| tokens.get() as usize);
    worker.note(format!("\nKernels, in a pass of {tokens} tokens\n{header}"))?;
    check::time(&*kernels, config.shape(), tokens, &mut Timer { worker, limits })?;

    if worker.wants("decode") {
        worker.note(format!("\nDecoding steps, as sequences x context\n{header}"))?;
        time_decoding(worker, config, limits)?;
    }
    Ok(())
}

fn time_decoding(worker: &mut Worker, config: &Config, limits: Limits) -> Result<()> {
    let on_gpu = [8, 256, 1024].into_iter().flat_map(|sequences| [[sequences, 512], [sequences, 8192]]).collect();
    let steps: Vec<_> = match &worker.arguments.decode[..] {
        [] if worker.kernels.gpu().is_some() => on_gpu,
        [] => vec![[8, 512]],
        given => given.into(),
    };
    let used = config.operations(ModelUse { trains: false, samples: true })?;
    let unusable = worker.assignment.broken.iter().chain(&worker.arguments.skip);
    let replaced = Vec::from_iter(unusable.filter(|name| used.contains(name.as_str())).cloned());
    let stand_ins =
        if replaced.is_empty() { String::new() } else { format!("  with the reference for {}", replaced.join(", ")) };
    let mut kernels = worker.kernels.clone();
    if !replaced.is_empty() {
        kernels = Arc::new(Guarded::new(kernels, replaced));
    }

    let options = Options { kernels: kernels.clone(), ..Options::new(Head::Language, Training::Frozen) };
    let footprint = Footprint::on(Hardware::of(&*kernels), config, &options)?;
    let model = Model::random(config.clone(), options, 0)?;
    let weights = Footprint::multiplied(config)? as f64;
    for step @ [sequences, context] in steps {
        let name = format!("decode {sequences}x{context}");
        if context > config.context {
            worker.note(format!("  {name} is past the model's context of {}", config.context))?;
            continue;
        }
        // A step that fails says nothing of the other sizes, so it goes by its own name.
        worker.run(true, &name, &name, || {
            let free = kernels.gpu().map_or(Ok(HOST_CACHE_BYTES), |gpu| gpu.memory().map(|it| it.free / 10 * 8))?;
            let room = (free / footprint.cache.token().max(1)) as usize;
            let cached = sequences * context;
            let attention = 4 * cached * config.layers * config.heads.query_width();
            let weight_bytes = weights * kernels.precision().size_in_bytes() as f64;
            let timing = Timing {
                seconds: model.time_decoding(step, room)?,
                flops: 2.0 * weights * sequences as f64 + attention as f64,
                bytes: weight_bytes + footprint.cache.bytes(cached, sequences) as f64,
            };
            let note = if cached > room { "  with some pages shared, since not all fit" } else { "" };
            Ok(vec![limits.line(&name, timing, &format!("{note}{stand_ins}"))])
        })?;
    }
    Ok(())
}
