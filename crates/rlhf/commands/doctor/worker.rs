//! The doctor's checks of one device in one precision, as numbered tasks in a process of their own.

use std::sync::Arc;

use anyhow::Result;
use candle_core::DType;
use rlhf_dist::Group;
use rlhf_kernels::Kernels;
use rlhf_kernels::check::{self, FEWEST_ROUNDS, Sizes};
use rlhf_track::console;

use super::report::{Assignment, Line, Message};
use super::{Arguments, speed, transfers};
use crate::plan::device;
use crate::plan::pretrained::Pretrained;

pub struct Worker<'a> {
    pub arguments: &'a Arguments,
    pub assignment: &'a Assignment,
    pub kernels: Arc<dyn Kernels>,
    /// Of the tasks so far, including those that were left out.
    count: usize,
}

pub fn run(arguments: &Arguments, assignment: &Assignment) -> Result<()> {
    // A worker that hangs must not outlive a doctor that is killed.
    rlhf_dist::end_with_parent()?;
    let precision = if assignment.is_bfloat16 { DType::BF16 } else { DType::F32 };
    let kernels = device::open_kernels(assignment.gpu, precision, arguments.kernels.as_deref())?;
    let mut worker = Worker { arguments, assignment, kernels: kernels.clone(), count: 0 };
    let rounds = arguments.rounds.get().into();

    worker.note(format!("\nKernels against their references, on {}", device::describe(&*kernels)))?;
    worker.compare(rounds, Sizes::Small)?;
    if kernels.gpu().is_some() {
        worker.task("offloading", "offloading", || Ok(vec![transfers::offloading(&*kernels)?]))?;
        worker.task("pageable_uploads", "pageable_uploads", || Ok(vec![transfers::pageable_uploads(&*kernels)?]))?;
    }
    if assignment.checks_nccl {
        worker.task("nccl", "nccl", || transfers::collectives(&*kernels, Group::default()))?;
    }
    let unchecked = Vec::from_iter(check::operations().filter(|operation| kernels.uses_reference(operation)));
    if !unchecked.is_empty() {
        worker.note(format!("  With no fast kernel to check: {}", unchecked.join(", ")))?;
    }

    let Some(model) = &arguments.model else { return Ok(()) };
    let config = Pretrained::locate_config(model)?.config;
    worker.note("\nThe same at the model's shapes")?;
    worker.compare(rounds.min(FEWEST_ROUNDS), Sizes::Model(config.shape()))?;
    if let Some(why) = kernels.gpu().and_then(|gpu| gpu.slow_attention(config.heads)) {
        worker.note(format!("  Its attention takes the slow reference path: {why}"))?;
    }
    if assignment.times { speed::run(&mut worker, &config) } else { Ok(()) }
}

impl Worker<'_> {
    /// Whether the user has asked for it, and it has not crashed or hung.
    pub fn wants(&self, operation: &str) -> bool {
        self.arguments.selects(operation) && !self.assignment.broken.iter().any(|broken| broken == operation)
    }

    pub fn task(&mut self, operation: &str, label: &str, work: impl FnOnce() -> Result<Vec<Line>>) -> Result<()> {
        self.run(self.wants(operation), operation, label, work)
    }

    /// Does `work` if it is wanted, unless an earlier worker has begun it. If it fails, the device may be unusable, so
    /// this worker ends too.
    pub fn run(
        &mut self,
        is_wanted: bool,
        operation: &str,
        label: &str,
        work: impl FnOnce() -> Result<Vec<Line>>,
    ) -> Result<()> {
        self.count += 1;
        if self.count <= self.assignment.begun || !is_wanted {
            return Ok(());
        }
        send(&Message::Begin { number: self.count, operation: operation.into(), label: label.into() })?;
        match work() {
            Ok(lines) => send(&Message::End(lines)),
            Err(error) => {
                send(&Message::Failed(format!("{error:#}")))?;
                // Dropping the device's tensors could fail too, and say more than is useful.
                std::process::exit(1)
            }
        }
    }

    pub fn note(&mut self, text: impl std::fmt::Display) -> Result<()> {
        self.count += 1;
        if self.count > self.assignment.begun { send(&Message::End(vec![Line::note(text)])) } else { Ok(()) }
    }

    fn compare(&mut self, rounds: usize, sizes: Sizes) -> Result<()> {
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

fn send(message: &Message) -> Result<()> {
    console::result(serde_json::to_string(message)?);
    Ok(())
}
