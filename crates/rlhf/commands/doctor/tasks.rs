//! Runs a worker's checks as numbered tasks, and reports the start and the result of each to the supervisor.

use std::sync::Arc;

use anyhow::Result;
use rlhf_kernels::Kernels;
use rlhf_track::console;

use super::Arguments;
use super::protocol::{OutputLine, WorkerAssignment, WorkerMessage};

pub struct DoctorWorker<'a> {
    pub arguments: &'a Arguments,
    pub assignment: &'a WorkerAssignment,
    pub kernels: Arc<dyn Kernels>,
    /// The number of tasks so far, including skipped ones, so that every worker numbers them alike.
    task_count: usize,
}

impl<'a> DoctorWorker<'a> {
    pub fn new(arguments: &'a Arguments, assignment: &'a WorkerAssignment, kernels: Arc<dyn Kernels>) -> Self {
        Self { arguments, assignment, kernels, task_count: 0 }
    }

    /// Returns whether the user selected `operation` and it has not failed in an earlier worker.
    pub fn wants(&self, operation: &str) -> bool {
        self.arguments.selects(operation) && !self.assignment.broken.iter().any(|broken| broken == operation)
    }

    /// Runs `work` as the next task, if `operation` is wanted.
    pub fn task(&mut self, operation: &str, label: &str, work: impl FnOnce() -> Result<Vec<OutputLine>>) -> Result<()> {
        self.task_if(self.wants(operation), operation, label, work)
    }

    /// Runs `work` as the next task if `is_wanted`, unless an earlier worker already started it. If it fails, the
    /// device may be unusable, so this worker exits.
    pub fn task_if(
        &mut self,
        is_wanted: bool,
        operation: &str,
        label: &str,
        work: impl FnOnce() -> Result<Vec<OutputLine>>,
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
            send(&WorkerMessage::End(vec![OutputLine::note(text)]))
        } else {
            Ok(())
        }
    }
}

fn send(message: &WorkerMessage) -> Result<()> {
    console::result(serde_json::to_string(message)?);
    Ok(())
}
