//! `rlhf doctor`: what this machine offers, and whether the kernels and collectives give right answers on it.

use std::num::NonZeroU16;
use std::process::Command;

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};
use rlhf_dist::{find_mpi, world};
use rlhf_kernels::{Cpu, Kernels, check, gpu};
use rlhf_track::console::result;
use rlhf_train::device;
use rlhf_train::settings::Device;

pub const EXAMPLES: &str = "Examples:\n  rlhf doctor\n  rlhf doctor --ranks 2        the collectives too";

#[derive(clap::Args)]
pub struct Arguments {
    /// auto, cpu, cuda or cuda:N; auto checks every GPU, or the CPU if there is none
    #[arg(long, default_value = "auto")]
    device: Device,
    /// Sets of random sizes for each kernel; 4 reach all of its paths
    #[arg(long, value_name = "N", default_value = "8")]
    rounds: NonZeroU16,
    /// Run as this many processes, through the local mpirun
    #[arg(long, value_name = "N")]
    pub ranks: Option<NonZeroU16>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (wanted, rounds) = (arguments.device, arguments.rounds.get().into());
    let cuda = match (gpu::HAS_CUDA, gpu::HAS_FLASH_ATTN) {
        (true, true) => "with CUDA, NCCL and flash-attn",
        (true, false) => "with CUDA and NCCL, without flash-attn",
        _ => "for the CPU",
    };
    result(format!("rlhf    {}, built {cuda}", env!("CARGO_PKG_VERSION")));
    result(format!("GPUs    {}", gpu::count().map_or_else(|why| format!("none: {why:#}"), |count| count.to_string())));
    result(format!("MPI     {}", find_mpi().unwrap_or_else(|why| format!("{why:#}; only several ranks need it"))));
    result(format!("Python  {}", python().unwrap_or("not found; only Python reward functions need it".into())));

    let ordinals: Vec<usize> = match wanted {
        Device::Auto if gpu::count().is_err() => Vec::new(),
        Device::Auto if world().size() == 1 => (0..gpu::count()?).collect(),
        _ => device::ordinal(wanted)?.into_iter().collect(),
    };
    let mut faults = if ordinals.is_empty() { examine(&Cpu, rounds)? } else { 0 };
    for ordinal in ordinals {
        for precision in [DType::BF16, DType::F32] {
            faults += examine(&*gpu::open(ordinal, precision, None)?, rounds)?;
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
    ["python3", "python"].into_iter().find_map(|program| {
        let output = Command::new(program).arg("--version").output().ok().filter(|output| output.status.success())?;
        Some(format!("{program} is {}", String::from_utf8_lossy(&output.stdout).trim()))
    })
}

/// Prints a line for each operation, and one more for each further rank on which it is wrong. Gives the count of
/// faults.
fn examine(kernels: &dyn Kernels, rounds: usize) -> Result<usize> {
    device::require_one_each(kernels)?;
    result(format!("\nKernels against their references, on {}", device::describe(kernels)));
    let verdicts = check::compare(kernels, rounds, None)?;
    let mut lines: Vec<(String, bool, String)> =
        verdicts.iter().map(|verdict| (verdict.operation.into(), verdict.agrees(), verdict.to_string())).collect();
    if kernels.gpu().is_some() {
        lines.push(offloading(kernels)?);
    }
    if world().size() > 1 {
        lines.extend(collectives(kernels)?);
    }
    let mut faults = 0;
    for (rank, lines) in world().exchange(lines)?.into_iter().enumerate() {
        for (operation, agrees, how) in lines.into_iter().filter(|(_, agrees, _)| rank == 0 || !agrees) {
            let place = if rank > 0 { format!(", on rank {rank}") } else { String::new() };
            result(format!("  {:<6}{operation:<22}{how}{place}", if agrees { "ok" } else { "WRONG" }));
            faults += usize::from(!agrees);
        }
    }
    if !kernels.unaccelerated().is_empty() {
        result(format!("  With no fast kernel to check: {}", kernels.unaccelerated().join(", ")));
    }
    Ok(faults)
}

/// To pinned memory and back. The host's copy is read, and then overwritten, as soon as that is allowed.
fn offloading(kernels: &dyn Kernels) -> Result<(String, bool, String)> {
    let want: Vec<f32> = (0..100_003).map(|at| at as f32).collect();
    let parked = kernels.park(&Tensor::new(&want[..], kernels.device())?)?;
    let left = parked.to_vec1::<f32>()?;
    let returned = kernels.fetch(&parked)?;
    kernels.assign(&parked, &parked.zeros_like()?)?;
    let is_right = left == want && returned.to_vec1::<f32>()? == want;
    Ok(("offloading".into(), is_right, format!("{} every value", if is_right { "keeps" } else { "does not keep" })))
}

/// Rank `r` sends `r + 2 b` as its block `b`.
fn collectives(kernels: &dyn Kernels) -> Result<[(String, bool, String); 4]> {
    let group = world().on(kernels.device())?;
    let (rank, ranks) = (group.rank(), group.size());
    let blocks =
        |value: &dyn Fn(usize) -> usize, count| (0..count * 1000).map(|at| value(at / 1000) as f32).collect::<Vec<_>>();
    let sent = Tensor::new(blocks(&|block| rank + 2 * block, ranks), kernels.device())?;
    let sum = |block: usize| (0..ranks).map(|rank| rank + 2 * block).sum();
    let judge = |name: &str, got: Tensor, want: Vec<f32>| {
        let is_right = got.to_vec1::<f32>()? == want;
        anyhow::Ok((
            name.into(),
            is_right,
            format!("is {} over {ranks} ranks", if is_right { "right" } else { "wrong" }),
        ))
    };
    Ok([
        judge("all_reduce", group.all_reduce(&sent)?.wait()?, blocks(&sum, ranks))?,
        judge("reduce_scatter", group.reduce_scatter(&sent)?.wait()?, blocks(&|_| sum(rank), 1))?,
        judge("all_gather", group.all_gather(&sent.narrow(0, 0, 1000)?)?.wait()?, blocks(&|from| from, ranks))?,
        judge("all_to_all", group.all_to_all(&sent)?.wait()?, blocks(&|from| from + 2 * rank, ranks))?,
    ])
}
