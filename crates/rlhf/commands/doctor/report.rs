//! What the doctor's worker process is asked to do, and what it reports. See `supervisor.rs` for why there is one.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// One device in one precision.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Assignment {
    /// `None` for the CPU.
    pub gpu: Option<usize>,
    pub is_bfloat16: bool,
    pub checks_nccl: bool,
    pub times: bool,
    /// How many of its tasks earlier workers have begun.
    pub begun: usize,
    /// The operations in which those crashed or hung. Later tasks leave them out.
    pub broken: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// A task begins. Counting from 1, it is the `number`th of the assignment.
    Begin {
        number: usize,
        operation: String,
        label: String,
    },
    End(Vec<Line>),
    /// The task has failed, for this reason, and the worker ends.
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub struct Line {
    pub text: String,
    pub is_fault: bool,
}

impl Line {
    pub fn note(text: impl Display) -> Self {
        Self { text: text.to_string(), is_fault: false }
    }

    pub fn verdict(name: &str, is_right: bool, how: impl Display) -> Self {
        Self { text: format!("  {:<6}{name:<23} {how}", if is_right { "ok" } else { "WRONG" }), is_fault: !is_right }
    }
}
