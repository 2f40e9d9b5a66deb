//! The Python programs that run users' rewards and tasks.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rlhf_process::program;
use rlhf_process::python::{Interpreter, Program, origin_of_error, result, timed_out};
use serde_json::Value;

pub const REWARD: Program = program!("rlhf_reward_forms", "rlhf_reward");
pub const TASK: Program = program!("rlhf_schemas", "rlhf_verl_stand_in", "rlhf_verl", "rlhf_trl", "rlhf_task");

/// Has it import the user's code, and gives what it says of that.
pub fn load(python: &mut Interpreter, setup: &Value, limit: Duration, when_slow: impl FnOnce()) -> Result<Value> {
    let reply = python.load(setup, limit, when_slow)?;
    let reply = reply.with_context(|| timed_out(limit, "reward.function.import_timeout"))?;
    result(&reply).cloned().map_err(|error| anyhow!("{error}{}", origin_of_error(&reply)))
}
