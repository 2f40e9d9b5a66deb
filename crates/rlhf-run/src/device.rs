//! Chooses, opens and describes the device that this rank computes on.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use rlhf_dist::{Placement, ProcessGroup, World};
use rlhf_kernels::{Cpu, CpuBf16, Heads, Kernels, driver, gpu, instruction_set};
use rlhf_model::DType;
use rlhf_settings::{Compute, Device, Gpu, Settings};
use rlhf_track::console;
use rlhf_track::statistics::GB;

/// Dense bfloat16 TFLOP/s from NVIDIA's data sheets, by words in a GPU's name. The first match counts.
const PEAKS: [(&str, f64); 16] = [
    ("B200", 2250.0),
    ("H100 PCIe", 756.0),
    ("H100 NVL", 835.0),
    ("H200 NVL", 835.0),
    ("H100", 989.0),
    ("H200", 989.0),
    ("GH200", 989.0),
    ("H800", 989.0),
    ("A100", 312.0),
    ("A800", 312.0),
    ("L40S", 362.0),
    ("L40", 181.0),
    ("L4", 121.0),
    ("A40", 150.0),
    ("A10", 125.0),
    ("RTX 4090", 165.0),
];

pub fn dtype(precision: Compute, on_gpu: bool) -> DType {
    if precision == Compute::Bfloat16 || (precision == Compute::Auto && on_gpu) { DType::BF16 } else { DType::F32 }
}

/// Returns this rank's GPU, or `None` for the CPU. A launcher may show a rank all of its node's GPUs, or only its own.
pub fn ordinal(device: Device, placement: Placement) -> Result<Option<usize>> {
    let count = match (device, gpu::count()) {
        (Device::Cpu, _) => return Ok(None),
        (Device::Auto, Err(why)) => {
            if gpu::HAS_CUDA {
                console::warn(format!("using the CPU, because {why:#}"));
            } else if driver::probe().is_some() {
                console::warn(format!(
                    "this machine has a GPU, but rlhf is using the CPU (device=cpu), because {why:#}"
                ));
            }
            return Ok(None);
        }
        (_, count) => count.with_context(|| format!("cannot use device={device}"))?,
    };
    let ordinal = if let Device::Cuda(Some(ordinal)) = device { ordinal } else { placement.local_rank % count };
    ensure!(ordinal < count, "there is no device={device}; the GPUs here are numbered 0 to {}", count - 1);
    Ok(Some(ordinal))
}

/// Refuses ranks that share a GPU, or of which only some have one.
pub fn require_one_each(kernels: &dyn Kernels, world: ProcessGroup) -> Result<()> {
    let ids = world.all_gather_object(kernels.gpu().map(|gpu| gpu.description().id))?;
    let with_gpu = ids.iter().flatten().count();
    let distinct = ids.iter().flatten().collect::<BTreeSet<_>>().len();
    ensure!(
        with_gpu == 0 || distinct == ids.len(),
        "each of the {} ranks needs a GPU of its own, and they have {distinct}; start fewer ranks on each host, and \
         set device to cuda with no number, or to cpu",
        ids.len()
    );
    Ok(())
}

/// Opens this rank's device, and returns its kernels.
pub(crate) fn open(settings: &Settings, world: World) -> Result<Arc<dyn Kernels>> {
    let ordinal = ordinal(settings.device, world.placement)?;
    let kernels = open_kernels(ordinal, dtype(settings.precision, ordinal.is_some()), settings.gpu.kernels.as_deref())?;
    require_one_each(&*kernels, world.group)?;
    Ok(kernels)
}

/// Returns the kernels of the GPU with this `ordinal`, or else the CPU's. `image` is the setting `gpu.kernels`.
pub fn open_kernels(ordinal: Option<usize>, precision: DType, image: Option<&Path>) -> Result<Arc<dyn Kernels>> {
    Ok(match (ordinal, precision) {
        (Some(ordinal), _) => {
            gpu::open(ordinal, precision, image).with_context(|| format!("cannot use cuda:{ordinal}"))?
        }
        (None, DType::F32) => Arc::new(Cpu),
        (None, _) => Arc::new(CpuBf16::fastest()),
    })
}

/// Describes a device for the start-up lines.
pub fn describe(kernels: &dyn Kernels) -> String {
    let is_bfloat16 = kernels.precision() == DType::BF16;
    if let Some(gpu) = kernels.gpu().map(|gpu| gpu.description()) {
        let precision = if is_bfloat16 { "bfloat16" } else { "float32" };
        return format!("cuda:{} ({}, {:.0} GB) in {precision}", gpu.ordinal, gpu.name, gpu.bytes as f64 / GB);
    }
    let threads = match rayon::current_num_threads() {
        1 => "1 thread".into(),
        count => format!("{count} threads"),
    };
    let bfloat16 = CpuBf16::fastest();
    if is_bfloat16 {
        format!("{threads} with {} in bfloat16", bfloat16.instruction_set())
    } else if bfloat16.beats_float32() {
        format!("{threads} with {} (precision=bfloat16 would be faster here)", instruction_set())
    } else {
        format!("{threads} with {}", instruction_set())
    }
}

/// Warns once for each model whose attention has no fast kernel on this GPU.
pub(crate) fn warn_of_slow_attention(kernels: &dyn Kernels, model: &str, heads: Heads) {
    static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let Some(reason) = kernels.gpu().and_then(|gpu| gpu.slow_attention(heads)) else { return };
    if WARNED.lock().is_ok_and(|mut warned| warned.insert(model.into())) {
        console::warn(format!("the attention of {model} takes the slow reference path: {reason}"));
    }
}

/// Returns one rank's peak FLOP/s, if it is known.
pub fn peak_flops(kernels: &dyn Kernels, settings: &Gpu) -> Option<f64> {
    let words: Vec<&str> = kernels.gpu()?.description().name.split([' ', '-']).collect();
    let listed = PEAKS.iter().find(|(name, _)| name.split(' ').all(|word| words.contains(&word)));
    settings.peak_tflops.or(listed.map(|(_, peak)| *peak)).map(|peak| peak * 1e12)
}

/// Adds advice to an error that says that a GPU ran out of memory.
pub fn advise(error: anyhow::Error) -> anyhow::Error {
    if !gpu::is_out_of_memory(&error) {
        return error;
    }
    anyhow::anyhow!(
        "{error:#}\n\
         The GPU ran out of memory. See with `nvidia-smi` whether another process holds some, or use less:\n  \
         in sampling: lower rollout.gpu_memory_utilization or rollout.max_sequences\n  \
         in training: lower actor.max_tokens and critic.max_tokens, \
         or set actor.recompute=true critic.recompute=true\n  \
         for the models: actor.optimizer_offload=true actor.param_offload=true (the same for critic), \
         model.lora_rank=16, or more GPUs with --plugin fsdp"
    )
}
