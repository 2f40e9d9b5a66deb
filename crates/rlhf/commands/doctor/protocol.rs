//! The messages between the doctor's supervisor and its worker process. `supervisor.rs` explains why there is a worker.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// The work of one worker process: the checks of one device in one precision.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct WorkerAssignment {
    /// The GPU's ordinal, or `None` for the CPU.
    pub gpu: Option<usize>,
    pub is_bfloat16: bool,
    pub checks_nccl: bool,
    pub runs_timings: bool,
    /// The number of tasks that earlier workers started. This worker skips them.
    pub tasks_started: usize,
    /// The operations that failed, crashed or hung in earlier workers. Later tasks skip them.
    pub broken: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub enum WorkerMessage {
    /// A task has started. `number` is its position in the assignment, counted from 1.
    Begin { number: usize, operation: String, label: String },
    /// The task has finished, with these lines to print.
    End(Vec<OutputLine>),
    /// The task failed with this error, and the worker is exiting.
    Failed(String),
}

/// A line of the doctor's output.
#[derive(Serialize, Deserialize)]
pub struct OutputLine {
    pub text: String,
    pub is_fault: bool,
}

impl OutputLine {
    pub fn note(text: impl Display) -> Self {
        Self { text: text.to_string(), is_fault: false }
    }

    pub fn verdict(name: &str, is_right: bool, how: impl Display) -> Self {
        let status = if is_right { "ok" } else { "WRONG" };
        Self { text: format!("  {status:<6}{name:<23} {how}"), is_fault: !is_right }
    }
}
