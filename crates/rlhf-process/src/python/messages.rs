//! Builds the error messages for users' code that fails, hangs or dies.

use std::time::Duration;

use anyhow::{Result, anyhow};
use rlhf_track::console::one_line;
use serde_json::Value;

/// How much of a process's output is kept to explain its failure.
const TAIL_BYTES: usize = 1000;

/// Returns a reply's result, or the exception that it reports as an error.
pub fn reply_result(reply: &Value) -> Result<&Value> {
    match reply["error"].as_str() {
        Some(error) => Err(anyhow!(one_line(error, 1000))),
        None => Ok(&reply["result"]),
    }
}

/// Returns the traceback and the interpreter's path from a reply that reports an exception, each starting on a new
/// line.
pub fn reply_traceback(reply: &Value) -> String {
    let mut lines = String::new();
    if let Some(traceback) = reply["trace"].as_str() {
        lines += &format!("\n{traceback}");
    }
    if let Some(python) = reply["python"].as_str() {
        lines += &format!("\nIt ran in {python}");
    }
    lines
}

pub fn timeout_message(timeout: Duration, setting: &str) -> String {
    format!("it timed out after {} s ({setting}), and was killed with its child processes", timeout.as_secs_f64())
}

/// The last bytes that a process has printed.
#[derive(Default)]
pub struct OutputTail(Vec<u8>);

impl OutputTail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    /// Returns a clause that quotes the output, to append to an error message. It is empty if nothing was printed.
    pub fn message_suffix(&self) -> String {
        match String::from_utf8_lossy(&self.0).trim() {
            "" => String::new(),
            output => format!("; it last printed: {}", one_line(output, TAIL_BYTES)),
        }
    }
}
