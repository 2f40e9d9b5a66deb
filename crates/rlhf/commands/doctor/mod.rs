//! `rlhf doctor`: what this machine offers, and whether the kernels and collectives give right answers on it.

mod report;
mod speed;
mod supervisor;
mod transfers;
mod worker;

use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use candle_core::DType;
use rlhf_dist::{Group, World, find_mpi};
use rlhf_kernels::{check, gpu};
use rlhf_settings::Device;
use rlhf_track::console::result;

use self::report::{Assignment, Line};
use crate::plan::device;
use crate::plan::pretrained::Pretrained;
use crate::plan::self_check::require_known;
use crate::ranks::end_when_stuck;

/// In seconds. A machine's first check also waits for the driver to compile candle's kernels.
const GPU_TIMEOUT: u32 = 120;
/// What `--only` and `--skip` take, besides the kernels' operations.
const OTHER_CHECKS: [&str; 4] = ["offloading", "pageable_uploads", "nccl", "decode"];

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
    /// Check and time only these: kernels as the report names them, offloading, pageable_uploads, nccl or decode
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    only: Vec<String>,
    /// Leave these out. The reference takes their place in the decoding steps that are timed
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    skip: Vec<String>,
    /// Report a check that takes longer as hung, and go on [default: 120 on a GPU, and no limit on the CPU]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<NonZeroU32>,
    /// The GPU's kernels as nvcc has rebuilt them, to load in place of the embedded ones
    #[arg(long, value_name = "FILE.fatbin")]
    kernels: Option<PathBuf>,
    /// Run as this many processes, through the local mpirun
    #[arg(long, value_name = "N")]
    pub ranks: Option<NonZeroU16>,
    /// An `Assignment` as JSON, for the process that does the checks
    #[arg(long, hide = true)]
    pub worker: Option<String>,
}

impl Arguments {
    fn selects(&self, name: &str) -> bool {
        let is_in = |names: &[String]| names.iter().any(|given| given == name);
        (self.only.is_empty() || is_in(&self.only)) && !is_in(&self.skip)
    }
}

pub fn run(arguments: &Arguments, world: World) -> Result<()> {
    if let Some(assignment) = &arguments.worker {
        return worker::run(arguments, &serde_json::from_str(assignment)?);
    }
    let known = Vec::from_iter(check::operations().chain(OTHER_CHECKS));
    require_known(&arguments.only, &known, "--only")?;
    require_known(&arguments.skip, &known, "--skip")?;
    ensure!(
        known.iter().any(|&name| arguments.selects(name) && (name != "decode" || arguments.time)),
        "--only and --skip leave nothing to check; `decode` is only timed, so it needs --model and --time"
    );
    arguments.model.as_deref().map(Pretrained::locate_config).transpose()?;
    describe_machine();

    let ranks = world.all;
    let gpus: Vec<usize> = match arguments.device {
        Device::Auto if gpu::count().is_err() => Vec::new(),
        Device::Auto if ranks.size() == 1 => (0..gpu::count()?).collect(),
        wanted => device::ordinal(wanted, world.placement)?.into_iter().collect(),
    };
    ensure!(arguments.kernels.is_none() || !gpus.is_empty(), "--kernels are a GPU's, and none is used; leave it out");
    let seconds = arguments.timeout.map_or(GPU_TIMEOUT, NonZeroU32::get).into();
    end_when_stuck(world, seconds, "--timeout sets the time limit, and NCCL_DEBUG=INFO shows what NCCL is doing")?;
    let limit = (arguments.timeout.is_some() || !gpus.is_empty()).then_some(Duration::from_secs(seconds));

    let mut faults = 0;
    for (at, assignment) in assignments(&gpus).into_iter().enumerate() {
        let checks_nccl = at == 0 && assignment.gpu.is_some() && ranks.size() == 1;
        let assignment = Assignment { checks_nccl, times: arguments.time && at == 0, ..assignment };
        faults += report(ranks, |show| supervisor::supervise(assignment, limit, show))?;
    }
    if ranks.size() > 1 && arguments.selects("nccl") {
        let kernels = device::open_kernels(gpus.first().copied(), DType::F32, arguments.kernels.as_deref())?;
        device::require_one_each(&*kernels, ranks)?;
        result("\nCollectives");
        faults +=
            report(ranks, |show| transfers::collectives(&*kernels, ranks).map(|it| it.into_iter().for_each(show)))?;
    }
    ensure!(
        faults == 0,
        "{faults} of the checks failed; please report this output. A GPU run replaces a wrong kernel as it starts, and \
         gpu.use_reference=[NAME] replaces one that crashes or hangs"
    );
    result("\nAll is well.");
    Ok(())
}

/// Each device in both precisions, with its usual one first.
fn assignments(gpus: &[usize]) -> Vec<Assignment> {
    let of = |gpu, is_bfloat16| Assignment { gpu, is_bfloat16, ..Assignment::default() };
    match gpus {
        [] => vec![of(None, false), of(None, true)],
        gpus => gpus.iter().flat_map(|&gpu| [of(Some(gpu), true), of(Some(gpu), false)]).collect(),
    }
}

/// Prints the first rank's lines as they come, and then the other ranks' faults. Gives the count of all faults.
fn report(ranks: Group, checks: impl FnOnce(&mut dyn FnMut(Line)) -> Result<()>) -> Result<usize> {
    let mut own_faults = Vec::new();
    checks(&mut |line| {
        result(&line.text);
        own_faults.extend(line.is_fault.then_some(line.text));
    })?;
    let faults = ranks.exchange(own_faults)?;
    for (rank, lines) in faults.iter().enumerate().skip(1) {
        lines.iter().for_each(|text| result(format!("{text}, on rank {rank}")));
    }
    Ok(faults.iter().map(Vec::len).sum())
}

fn describe_machine() {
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
}

fn python() -> Option<String> {
    rlhf_process::python::candidates(None).into_iter().find_map(|program| {
        let output = Command::new(&program).arg("--version").output().ok().filter(|output| output.status.success())?;
        Some(format!("{} is {}", program.display(), String::from_utf8_lossy(&output.stdout).trim()))
    })
}
