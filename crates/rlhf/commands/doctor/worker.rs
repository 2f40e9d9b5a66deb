//! The doctor's worker process, which checks one device in one precision as a sequence of numbered tasks.

use anyhow::Result;
use candle_core::DType;
use rlhf_dist::ProcessGroup;
use rlhf_kernels::check::{self, MIN_ROUNDS, Sizes};

use super::protocol::{OutputLine, WorkerAssignment};
use super::tasks::DoctorWorker;
use super::{Arguments, speed, transfers};
use rlhf_run::device;
use rlhf_run::pretrained::Pretrained;

pub fn run(arguments: &Arguments, assignment: &WorkerAssignment) -> Result<()> {
    // If the doctor is killed, a hung worker must not be left running.
    rlhf_dist::end_with_parent()?;
    let precision = if assignment.is_bfloat16 { DType::BF16 } else { DType::F32 };
    let kernels = device::open_kernels(assignment.gpu, precision, arguments.kernels.as_deref())?;
    let mut worker = DoctorWorker::new(arguments, assignment, kernels.clone());
    let rounds = arguments.rounds.get().into();

    worker.note(format!("\nKernels against their references, on {}", device::describe(&*kernels)))?;
    compare_kernels(&mut worker, rounds, Sizes::Small)?;
    if kernels.gpu().is_some() {
        worker.task("offloading", "offloading", || Ok(vec![transfers::offloading(&*kernels)?]))?;
        worker.task("pageable_uploads", "pageable_uploads", || Ok(vec![transfers::pageable_uploads(&*kernels)?]))?;
    }
    if assignment.checks_nccl {
        worker.task("nccl", "nccl", || transfers::collectives(&*kernels, ProcessGroup::default()))?;
    }
    let unchecked = Vec::from_iter(check::operations().filter(|operation| kernels.uses_reference(operation)));
    if !unchecked.is_empty() {
        worker.note(format!("  With no fast kernel to check: {}", unchecked.join(", ")))?;
    }

    let Some(model) = &arguments.model else { return Ok(()) };
    let config = Pretrained::locate_config(model)?.config;
    worker.note("\nThe same at the model's shapes")?;
    compare_kernels(&mut worker, rounds.min(MIN_ROUNDS), Sizes::Model(config.shape()))?;
    if let Some(why) = kernels.gpu().and_then(|gpu| gpu.slow_attention(config.heads)) {
        worker.note(format!("  Its attention takes the slow reference path: {why}"))?;
    }
    if assignment.runs_timings { speed::run(&mut worker, &config) } else { Ok(()) }
}

/// Compares each fast kernel with its reference implementation.
fn compare_kernels(worker: &mut DoctorWorker, rounds: usize, sizes: Sizes) -> Result<()> {
    let kernels = worker.kernels.clone();
    for operation in check::operations().filter(|operation| !kernels.uses_reference(operation)) {
        worker.task(operation, operation, || {
            let verdict = check::compare(&*kernels, operation, rounds, sizes)?;
            Ok(vec![OutputLine::verdict(operation, verdict.agrees(), verdict)])
        })?;
    }
    Ok(())
}
