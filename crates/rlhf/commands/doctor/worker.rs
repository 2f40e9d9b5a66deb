//! The doctor's worker process, which checks one device in one precision as a sequence of numbered tasks.

use std::sync::Arc;

use anyhow::Result;
use candle_core::DType;
use rlhf_dist::ProcessGroup;
use rlhf_kernels::Kernels;
use rlhf_kernels::check::{self, MIN_ROUNDS, Sizes};
use rlhf_track::console;

use super::protocol::{Assignment, Line, WorkerMessage};
use super::{Arguments, speed, transfers};
use rlhf_run::device;
use rlhf_run::pretrained::Pretrained;

pub struct Worker<'a> {
    pub arguments: &'a Arguments,
    pub assignment: &'a Assignment,
    pub kernels: Arc<dyn Kernels>,
    /// The number of tasks so far, including skipped ones, so that every worker numbers them alike.
    task_count: usize,
}

pub fn run(arguments: &Arguments, assignment: &Assignment) -> Result<()> {
    // If the doctor is killed, a hung worker must not be left running.
    rlhf_dist::end_with_parent()?;
    let precision = if assignment.is_bfloat16 { DType::BF16 } else { DType::F32 };
    let kernels = device::open_kernels(assignment.gpu, precision, arguments.kernels.as_deref())?;
    let mut worker = Worker { arguments, assignment, kernels: kernels.clone(), task_count: 0 };
    let rounds = arguments.rounds.get().into();

    worker.note(format!("\nKernels against their references, on {}", device::describe(&*kernels)))?;
    worker.compare_kernels(rounds, Sizes::Small)?;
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
    worker.compare_kernels(rounds.min(MIN_ROUNDS), Sizes::Model(config.shape()))?;
    if let Some(why) = kernels.gpu().and_then(|gpu| gpu.slow_attention(config.heads)) {
        worker.note(format!("  Its attention takes the slow reference path: {why}"))?;
    }
    if assignment.runs_timings { speed::run(&mut worker, &config) } else { Ok(()) }
}

impl Worker<'_> {
    /// Returns whether the user selected `operation` and it has not failed in an earlier worker.
    pub fn wants(&self, operation: &str) -> bool {
        self.arguments.selects(operation) && !self.assignment.broken.iter().any(|broken| broken == operation)
    }

    /// Runs `work` as the next task, if `operation` is wanted.
    pub fn task(&mut self, operation: &str, label: &str, work: impl FnOnce() -> Result<Vec<Line>>) -> Result<()> {
        self.task_if(self.wants(operation), operation, label, work)
    }

    /// Runs `work` as the next task if `is_wanted`, unless an earlier worker already started it. If it fails, the
    /// device may be unusable, so this worker exits.
    pub fn task_if(
        &mut self,
        is_wanted: bool,
        operation: &str,
        label: &str,
        work: impl FnOnce() -> Result<Vec<Line>>,
    ) -> Result<()> {
        self.task_count += 1;
        if self.task_count <= self.assignment.tasks_started || !is_wanted {
            return Ok(());
        }
        send(&WorkerMessage::Begin { number: self.task_count, operation: operation.into(), label: label.into() })?;
        match work() {
            Ok(lines) => send(&WorkerMessage::End(lines)),
            Err(error) => {
                send(&WorkerMessage::Failed(format!("{error:#}")))?;
                // Exit without unwinding, because freeing the device's tensors could fail and print misleading errors.
                std::process::exit(1)
            }
        }
    }

    /// Prints a line, unless an earlier worker already printed it.
    pub fn note(&mut self, text: impl std::fmt::Display) -> Result<()> {
        self.task_count += 1;
        if self.task_count > self.assignment.tasks_started {
            send(&WorkerMessage::End(vec![Line::note(text)]))
        } else {
            Ok(())
        }
    }

    /// Compares each fast kernel with its reference implementation.
    fn compare_kernels(&mut self, rounds: usize, sizes: Sizes) -> Result<()> {
        let kernels = self.kernels.clone();
        for operation in check::operations().filter(|operation| !kernels.uses_reference(operation)) {
            self.task(operation, operation, || {
                let verdict = check::compare(&*kernels, operation, rounds, sizes)?;
                Ok(vec![Line::verdict(operation, verdict.agrees(), verdict)])
            })?;
        }
        Ok(())
    }
}

fn send(message: &WorkerMessage) -> Result<()> {
    console::result(serde_json::to_string(message)?);
    Ok(())
}
