//! The Python program that runs users' tools, environments and agents.

use rlhf_process::program;
use rlhf_process::python::Program;

pub const TASK_PROGRAM: Program = program!(
    "rlhf_schemas",
    "rlhf_results",
    "rlhf_mcp",
    "rlhf_verl_stand_in",
    "rlhf_verl",
    "rlhf_trl",
    "rlhf_agent",
    "rlhf_reasoning_gym",
    "rlhf_verifiers",
    "rlhf_openenv",
    "rlhf_task"
);
