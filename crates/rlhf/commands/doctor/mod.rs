//! `rlhf doctor`: describes this node, and checks that the kernels and collectives give correct results on it.

mod protocol;
mod speed;
mod supervisor;
mod tasks;
mod transfers;
mod worker;

use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use candle_core::DType;
use rlhf_dist::{ProcessGroup, World, find_mpi};
use rlhf_kernels::{check, gpu};
use rlhf_settings::Device;
use rlhf_track::console::result;

use self::protocol::{OutputLine, WorkerAssignment};
use rlhf_run::device;
use rlhf_run::pretrained::Pretrained;
use rlhf_run::self_check::require_known;
use rlhf_run::stopping::end_when_stuck;

/// The default timeout of a check. It is long because a node's first check waits for the driver to compile candle's
/// kernels.
const GPU_TIMEOUT_SECONDS: u32 = 120;
/// The names that `--only` and `--skip` accept besides those of the kernels.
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
    /// How many sets of random sizes to check each kernel with; 4 cover all of its code paths
    #[arg(long, value_name = "N", default_value = "8")]
    rounds: NonZeroU16,
    /// Also check the kernels at this model's shapes: a config.json, a folder or a hub name. No weights are read
    #[arg(long, value_name = "CONFIG")]
    model: Option<String>,
    /// Time each kernel, and whole decode steps, at the model's shapes
    #[arg(long, requires = "model")]
    time: bool,
    /// The number of tokens in the timed micro-batch [default: 8192, or 512 on the CPU]
    #[arg(long, value_name = "N", requires = "time")]
    tokens: Option<NonZeroU32>,
    /// The decode steps to time [default: 8, 256 and 1024 sequences at 512 and 8192 tokens, or 8x512 on the CPU]
    #[arg(long, value_name = "SEQUENCESxCONTEXT,...", requires = "time")]
    #[arg(value_delimiter = ',', value_parser = speed::parse_decode_size)]
    decode: Vec<speed::DecodeSize>,
    /// Check and time only these: kernels as the report names them, offloading, pageable_uploads, nccl or decode
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    only: Vec<String>,
    /// Skip these. Timed decode steps use the reference implementation of a skipped kernel
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    skip: Vec<String>,
    /// Report a check as hung after this long, and continue [default: 120 on a GPU, and no limit on the CPU]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<NonZeroU32>,
    /// The GPU's kernels as nvcc has rebuilt them, to load in place of the embedded ones
    #[arg(long, value_name = "FILE.fatbin")]
    kernels: Option<PathBuf>,
    /// Run as this many processes, through the local mpirun
    #[arg(long, value_name = "N")]
    pub ranks: Option<NonZeroU16>,
    /// Internal: an `WorkerAssignment` as JSON, which makes this process a worker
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
    // A bad `--model` is reported before any check runs.
    if let Some(model) = &arguments.model {
        Pretrained::locate_config(model)?;
    }
    describe_node();

    let ranks = world.group;
    let gpus: Vec<usize> = match arguments.device {
        Device::Auto if gpu::count().is_err() => Vec::new(),
        Device::Auto if ranks.size() == 1 => (0..gpu::count()?).collect(),
        wanted => device::ordinal(wanted, world.placement)?.into_iter().collect(),
    };
    ensure!(arguments.kernels.is_none() || !gpus.is_empty(), "--kernels are a GPU's, and none is used; leave it out");
    let seconds = arguments.timeout.map_or(GPU_TIMEOUT_SECONDS, NonZeroU32::get).into();
    end_when_stuck(world, seconds, "--timeout sets the time limit, and NCCL_DEBUG=INFO shows what NCCL is doing")?;
    let limit = (arguments.timeout.is_some() || !gpus.is_empty()).then_some(Duration::from_secs(seconds));

    let mut faults = 0;
    for (at, assignment) in assignments(&gpus).into_iter().enumerate() {
        let checks_nccl = at == 0 && assignment.gpu.is_some() && ranks.size() == 1;
        let assignment = WorkerAssignment { checks_nccl, runs_timings: arguments.time && at == 0, ..assignment };
        faults += run_and_print(ranks, |show| supervisor::supervise(assignment, limit, show))?;
    }
    if ranks.size() > 1 && arguments.selects("nccl") {
        let kernels = device::open_kernels(gpus.first().copied(), DType::F32, arguments.kernels.as_deref())?;
        device::require_one_each(&*kernels, ranks)?;
        result("\nCollectives");
        faults += run_and_print(ranks, |show| {
            for line in transfers::collectives(&*kernels, ranks)? {
                show(line);
            }
            Ok(())
        })?;
    }
    ensure!(
        faults == 0,
        "{faults} of the checks failed; please report this output. A GPU run replaces a wrong kernel as it starts, and \
         gpu.use_reference=[NAME] replaces one that crashes or hangs"
    );
    result("\nAll is well.");
    Ok(())
}

/// Returns an assignment for each device in each precision, with the device's default precision first.
fn assignments(gpus: &[usize]) -> Vec<WorkerAssignment> {
    let of = |gpu, is_bfloat16| WorkerAssignment { gpu, is_bfloat16, ..WorkerAssignment::default() };
    match gpus {
        [] => vec![of(None, false), of(None, true)],
        gpus => gpus.iter().flat_map(|&gpu| [of(Some(gpu), true), of(Some(gpu), false)]).collect(),
    }
}

/// Runs `checks` on every rank. Prints rank 0's lines as they arrive, and then the other ranks' failures. Returns the
/// total number of failures.
fn run_and_print(ranks: ProcessGroup, checks: impl FnOnce(&mut dyn FnMut(OutputLine)) -> Result<()>) -> Result<usize> {
    let mut own_faults = Vec::new();
    checks(&mut |line| {
        result(&line.text);
        if line.is_fault {
            own_faults.push(line.text);
        }
    })?;
    let faults = ranks.all_gather_object(own_faults)?;
    for (rank, lines) in faults.iter().enumerate().skip(1) {
        for text in lines {
            result(format!("{text}, on rank {rank}"));
        }
    }
    Ok(faults.iter().map(Vec::len).sum())
}

fn describe_node() {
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
        python_version().unwrap_or("not found; only rewards, plugins and tools in Python need it".into())
    ));
}

/// Returns the name and version of the first Python interpreter that runs.
fn python_version() -> Option<String> {
    rlhf_process::python::interpreter_candidates(None).into_iter().find_map(|program| {
        let output = Command::new(&program).arg("--version").output().ok().filter(|output| output.status.success())?;
        Some(format!("{} is {}", program.display(), String::from_utf8_lossy(&output.stdout).trim()))
    })
}
