//! `rlhf doctor --time`: how long each kernel and a whole decoding step take, beside the least that the device allows.

use std::sync::Arc;

use anyhow::{Context, Result};
use rlhf_kernels::Kernels;
use rlhf_kernels::check::{self, Timing};
use rlhf_model::{Config, Footprint, Hardware, Head, Model, Options, Training};
use rlhf_track::console::result;

use crate::plan::device;

/// Of a cache on the CPU.
const HOST_CACHE_BYTES: u64 = 2 << 30;

/// `SEQUENCESxCONTEXT`
pub fn parse_step(text: &str) -> Result<[usize; 2]> {
    let count = |text: &str| text.parse().ok().filter(|count| (1..=1 << 20).contains(count));
    let sizes = text.split_once('x').and_then(|(sequences, context)| Some([count(sequences)?, count(context)?]));
    sizes.context("it must be sequences and their context, as in 256x512")
}

pub fn run(kernels: &Arc<dyn Kernels>, config: &Config, tokens: Option<usize>, steps: &[[usize; 2]]) -> Result<()> {
    let gpu = kernels.gpu();
    let peak = device::peak_flops(&**kernels, &Default::default());
    let bandwidth = gpu.and_then(|gpu| gpu.description().bandwidth);
    let line = |name: &str, seconds: f64, flops: f64, bytes: f64, note: &str| {
        let least = bandwidth.map(|rate| (bytes / rate).max(peak.map_or(0.0, |peak| flops / peak)));
        let limit = least.map_or(format!("{:>12}{:>8}", "-", "-"), |least| {
            format!("{:>12.1}{:>7.0}%", least * 1e6, 100.0 * least / seconds)
        });
        let (tflops, gb) = (flops / seconds / 1e12, bytes / seconds / 1e9);
        result(format!("  {name:<26}{:>12.1}{limit}{tflops:>10.2}{gb:>9.1}{note}", seconds * 1e6));
    };
    let header = format!("  {:<26}{:>12}{:>12}{:>8}{:>10}{:>9}", "", "µs", "limit, µs", "of it", "TFLOP/s", "GB/s");
    let rate = |rate: Option<f64>, unit: f64| rate.map_or("unknown".into(), |rate| format!("{:.0}", rate / unit));
    result(format!("\nThe device's limits: {} TFLOP/s, {} GB/s", rate(peak, 1e12), rate(bandwidth, 1e9)));

    let tokens = tokens.unwrap_or(if gpu.is_some() { 8192 } else { 512 });
    result(format!("\nKernels, in a pass of {tokens} tokens\n{header}"));
    check::time(&**kernels, config.shape(), tokens, &mut |Timing { operation, of, seconds, flops, bytes }| {
        line(&format!("{operation} {of}"), seconds, flops, bytes, "")
    })?;

    let on_gpu = [8, 256, 1024].into_iter().flat_map(|sequences| [[sequences, 512], [sequences, 8192]]).collect();
    let steps: Vec<_> = match steps {
        [] if gpu.is_some() => on_gpu,
        [] => vec![[8, 512]],
        given => given.into(),
    };
    result(format!("\nDecoding steps, as sequences x context\n{header}"));
    let options = Options { kernels: kernels.clone(), ..Options::new(Head::Language, Training::Frozen) };
    let footprint = Footprint::on(Hardware::of(&**kernels), config, &options)?;
    let (model, weights) = (Model::random(config.clone(), options, 0)?, Footprint::multiplied(config)? as f64);
    for step @ [sequences, context] in steps {
        if context > config.context {
            result(format!("  decode {sequences}x{context} is past the model's context of {}", config.context));
            continue;
        }
        let free = gpu.map_or(Ok(HOST_CACHE_BYTES), |gpu| gpu.memory().map(|memory| memory.free / 10 * 8))?;
        let (room, cached) = ((free / footprint.cache.token().max(1)) as usize, sequences * context);
        let flops = 2.0 * weights * sequences as f64 + (4 * cached * config.layers * config.heads.query_width()) as f64;
        let bytes =
            weights * kernels.precision().size_in_bytes() as f64 + footprint.cache.bytes(cached, sequences) as f64;
        let note = if cached > room { "  with some pages shared, since not all fit" } else { "" };
        line(&format!("decode {sequences}x{context}"), model.time_decoding(step, room)?, flops, bytes, note);
    }
    Ok(())
}
