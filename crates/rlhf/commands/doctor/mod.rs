//! `rlhf doctor`: what this machine offers, and whether the kernels and collectives give right answers on it.

mod speed;

use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};
use rlhf_dist::{Group, World, find_mpi};
use rlhf_kernels::check::{self, FEWEST_ROUNDS, ModelShape};
use rlhf_kernels::{Cpu, CpuBf16, Kernels, gpu};
use rlhf_settings::Device;
use rlhf_track::console::result;

use crate::plan::device;
use crate::plan::pretrained::Pretrained;

pub const EXAMPLES: &str = "\
Examples:
  rlhf doctor
  rlhf doctor --ranks 2                                     the collectives over two ranks
  rlhf doctor --model Qwen/Qwen2.5-0.5B-Instruct --time     at that model's shapes, with each kernel's time";

#[derive(clap::Args)]
pub struct Arguments {
    /// auto, cpu, cuda or cuda:N; auto checks every GPU, or the CPU if there is none
    #[arg(long, default_value = "auto")]
    device: Device,
    /// Sets of random sizes for each kernel; 4 reach all of its paths
    #[arg(long, value_name = "N", default_value = "8")]
    rounds: NonZeroU16,
    /// Also check the kernels at this model's shapes: a config.json, a folder or a hub name. No weights are read
    #[arg(long, value_name = "CONFIG")]
    model: Option<String>,
    /// Time each kernel, and whole decoding steps, at the model's shapes
    #[arg(long, requires = "model")]
    time: bool,
    /// The tokens in a pass that is timed [default: 8192, or 512 on the CPU]
    #[arg(long, value_name = "N", requires = "time")]
    tokens: Option<NonZeroU32>,
    /// The decoding steps to time [default: 8, 256 and 1024 sequences at 512 and 8192 tokens, or 8x512 on the CPU]
    #[arg(long, value_name = "SEQUENCESxCONTEXT,...", requires = "time")]
    #[arg(value_delimiter = ',', value_parser = speed::parse_step)]
    decode: Vec<[usize; 2]>,
    /// The GPU's kernels as nvcc has rebuilt them, to load in place of the embedded ones
    #[arg(long, value_name = "FILE.fatbin")]
    kernels: Option<PathBuf>,
    /// Run as this many processes, through the local mpirun
    #[arg(long, value_name = "N")]
    pub ranks: Option<NonZeroU16>,
}

pub fn run(arguments: &Arguments, World { all: world, placement, .. }: World) -> Result<()> {
    let (wanted, rounds) = (arguments.device, arguments.rounds.get().into());
    let model = arguments.model.as_deref().map(Pretrained::locate_config).transpose()?.map(|model| model.config);
    let cuda = match (gpu::HAS_CUDA, gpu::HAS_FLASH_ATTN) {
        (true, true) => "with CUDA, NCCL and flash-attn",
        (true, false) => "with CUDA and NCCL, without flash-attn",
        _ => "for the CPU",
    };
    result(format!("rlhf    {}, built {cuda}", env!("CARGO_PKG_VERSION")));
    result(format!("GPUs    {}", gpu::count().map_or_else(|why| format!("none: {why:#}"), |count| count.to_string())));
    result(format!("MPI     {}", find_mpi().unwrap_or_else(|why| format!("{why:#}; only several ranks need it"))));
    result(format!(
        "Python  {}",
        python().unwrap_or("not found; only rewards, plugins and tools in Python need it".into())
    ));

    let ordinals: Vec<usize> = match wanted {
        Device::Auto if gpu::count().is_err() => Vec::new(),
        Device::Auto if world.size() == 1 => (0..gpu::count()?).collect(),
        _ => device::ordinal(wanted, placement)?.into_iter().collect(),
    };
    ensure!(
        arguments.kernels.is_none() || !ordinals.is_empty(),
        "--kernels are a GPU's, and none is used; leave it out"
    );
    let on_gpus =
        ordinals.iter().flat_map(|&ordinal| [DType::BF16, DType::F32].map(|precision| (Some(ordinal), precision)));
    let on_cpu = [(None, DType::F32), (None, DType::BF16)].into_iter().filter(|_| ordinals.is_empty());
    let mut faults = 0;
    for (at, device) in on_gpus.chain(on_cpu).enumerate() {
        let kernels = match device {
            (Some(ordinal), precision) => gpu::open(ordinal, precision, arguments.kernels.as_deref())?,
            (None, DType::F32) => Arc::new(Cpu),
            (None, _) => Arc::new(CpuBf16::fastest()),
        };
        device::require_one_each(&*kernels, world)?;
        result(format!("\nKernels against their references, on {}", device::describe(&*kernels)));
        let mut lines = compare(&*kernels, rounds, None)?;
        if kernels.gpu().is_some() {
            lines.push(offloading(&*kernels)?);
        }
        if world.size() > 1 {
            lines.extend(collectives(&*kernels, world)?);
        } else if at == 0 && kernels.gpu().is_some() {
            lines.extend(
                collectives(&*kernels, world)
                    .map_or_else(|why| vec![("nccl".into(), false, format!("fails: {why:#}"))], Vec::from),
            );
        }
        faults += print(lines, world)?;
        if !kernels.unaccelerated().is_empty() {
            result(format!("  With no fast kernel to check: {}", kernels.unaccelerated().join(", ")));
        }
        let Some(config) = &model else { continue };
        result("\nThe same at the model's shapes");
        faults += print(compare(&*kernels, rounds.min(FEWEST_ROUNDS), Some(config.shape()))?, world)?;
        if let Some(why) = kernels.gpu().and_then(|gpu| gpu.slow_attention(config.heads)) {
            result(format!("  Its attention takes the slow reference path: {why}"));
        }
        if arguments.time && at == 0 {
            speed::run(&kernels, config, arguments.tokens.map(|tokens| tokens.get() as usize), &arguments.decode)?;
        }
    }
    ensure!(
        faults == 0,
        "{faults} of the checks failed; please report this output. A GPU run replaces such kernels as it starts"
    );
    result("\nAll is well.");
    Ok(())
}

fn python() -> Option<String> {
    rlhf_process::python::candidates(None).into_iter().find_map(|program| {
        let output = Command::new(&program).arg("--version").output().ok().filter(|output| output.status.success())?;
        Some(format!("{} is {}", program.display(), String::from_utf8_lossy(&output.stdout).trim()))
    })
}

/// What was checked, whether it is right, and how.
type Line = (String, bool, String);

fn compare(kernels: &dyn Kernels, rounds: usize, model: Option<ModelShape>) -> Result<Vec<Line>> {
    let verdicts = check::compare(kernels, rounds, model)?;
    Ok(verdicts.iter().map(|verdict| (verdict.operation.into(), verdict.agrees(), verdict.to_string())).collect())
}

/// Each line, and one more for each further rank on which it is wrong. Gives the count of faults.
fn print(lines: Vec<Line>, world: Group) -> Result<usize> {
    let mut faults = 0;
    for (rank, lines) in world.exchange(lines)?.into_iter().enumerate() {
        for (operation, agrees, how) in lines.into_iter().filter(|(_, agrees, _)| rank == 0 || !agrees) {
            let place = if rank > 0 { format!(", on rank {rank}") } else { String::new() };
            result(format!("  {:<6}{operation:<24}{how}{place}", if agrees { "ok" } else { "WRONG" }));
            faults += usize::from(!agrees);
        }
    }
    Ok(faults)
}

/// To pinned memory and back. The host's copy is read, and then overwritten, as soon as that is allowed.
fn offloading(kernels: &dyn Kernels) -> Result<Line> {
    let want: Vec<f32> = (0..100_003).map(|at| at as f32).collect();
    let parked = kernels.park(&Tensor::new(&want[..], kernels.device())?)?;
    let left = parked.to_vec1::<f32>()?;
    let returned = kernels.fetch(&parked)?;
    kernels.assign(&parked, &parked.zeros_like()?)?;
    let is_right = left == want && returned.to_vec1::<f32>()? == want;
    Ok(("offloading".into(), is_right, format!("{} every value", if is_right { "keeps" } else { "does not keep" })))
}

/// Rank `r` sends `r + 2 b` as its block `b`.
fn collectives(kernels: &dyn Kernels, world: Group) -> Result<Vec<Line>> {
    let group = world.connect(kernels.device())?;
    let (rank, ranks) = (group.rank(), group.size());
    let blocks =
        |value: &dyn Fn(usize) -> usize, count| (0..count * 1000).map(|at| value(at / 1000) as f32).collect::<Vec<_>>();
    let sent = Tensor::new(blocks(&|block| rank + 2 * block, ranks), kernels.device())?;
    let sum = |block: usize| (0..ranks).map(|rank| rank + 2 * block).sum();
    let over = if ranks == 1 { "through NCCL, on one rank".into() } else { format!("over {ranks} ranks") };
    let judge = |name: &str, got: Tensor, want: Vec<f32>| {
        let is_right = got.to_vec1::<f32>()? == want;
        anyhow::Ok((name.into(), is_right, format!("is {} {over}", if is_right { "right" } else { "wrong" })))
    };
    let mut lines = vec![
        judge("all_reduce", group.all_reduce(&sent)?.wait()?, blocks(&sum, ranks))?,
        judge("reduce_scatter", group.reduce_scatter(&sent)?.wait()?, blocks(&|_| sum(rank), 1))?,
        judge("all_gather", group.all_gather(&sent.narrow(0, 0, 1000)?)?.wait()?, blocks(&|from| from, ranks))?,
        judge("all_to_all", group.all_to_all(&sent)?.wait()?, blocks(&|from| from + 2 * rank, ranks))?,
    ];
    if ranks > 1 {
        // A rank sends its first blocks, one to each rank before it and none to the rest.
        let traded = group.trade_rows(&sent.reshape((ranks, ()))?, |from, to| usize::from(to < from))?.flatten_all()?;
        let later =
            blocks(&|at| if rank + 1 < ranks { rank + 1 + at + 2 * rank } else { 0 }, (ranks - rank - 1).max(1));
        lines.push(judge("uneven all_to_all", traded, later)?);
        let ones = (sent.ones_like()? * f64::from(rank < 2))?.to_dtype(DType::BF16)?;
        group.sum_in_place(&ones)?;
        lines.push(judge("bfloat16 sum", ones.to_dtype(DType::F32)?, blocks(&|_| 2, ranks))?);
    }
    Ok(lines)
}
