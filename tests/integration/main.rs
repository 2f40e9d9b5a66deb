//! Invariants of the runtime, and tests of the real binary as users run it.
//!
//! Tests that need the Hugging Face Hub, Python, MPI, Chromium, `make` or nvcc are marked `#[ignore]`. The start of
//! such a test's name (`serial_`, `slow_`) says which stage of CI runs it; `.ci/run` lists the prefixes.

mod ablate;
mod adapters;
mod agents;
mod algorithms;
mod async_rollouts;
mod checkpoints;
mod command_line;
#[path = "../common.rs"]
mod common;
mod cuda;
mod curricula;
mod data;
mod defaults;
mod devices;
mod distributed;
mod families;
mod formats;
mod guards;
mod hub;
mod manual;
mod memory;
mod mixing;
mod mock_server;
mod models;
mod objectives;
mod packages;
mod parallelism;
mod planning;
mod plugins;
mod quantization;
mod recipes;
mod rewards;
mod row_contents;
mod runtime;
mod settings;
mod sweep;
mod third_party;
#[path = "../families.rs"]
mod tiny;
mod tokens;
mod tracking;
mod training;
mod transcripts;
mod validation;

use common::Sandbox;
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

/// Settings for online training of a tiny model. Its random answers seldom hold the right number, so it is rewarded for
/// writing an `e`. Adam's epsilon is large, so that rounding errors in small gradients are not amplified.
const ONLINE: &str = "model.path=models/llama data.train_files=builtin:arithmetic/train data.batch_size=4 rollout.n=3 \
    data.max_response_length=8 trainer.steps=2 actor.lr=1e-2 actor.eps=1e-2 critic.lr=1e-2 critic.eps=1e-2 \
    plugins.reward=regex:pattern=e";

/// Settings for offline training of the same model, on 48 stored trajectories.
const OFFLINE: &str = "model.path=models/llama data.train_files=inputs/offline/text.parquet data.batch_size=16 \
    trainer.steps=2 actor.lr=1e-2 actor.eps=1e-2 critic.lr=1e-2 critic.eps=1e-2";

/// Settings for training the same model on preference pairs.
const PAIRS: &str = "model.path=models/llama data.train_files=objectives/dpo/data.jsonl data.batch_size=4 \
    trainer.steps=2 actor.lr=1e-2 actor.eps=1e-2";

const VAL: &str = "data.val_files=builtin:arithmetic/test";

/// Returns each step's metrics without the timings and throughputs, which differ from run to run.
fn without_timing(steps: &[Value]) -> Vec<Vec<(String, Value)>> {
    let is_stable = |(name, _): &(String, Value)| !name.starts_with("timing") && !name.starts_with("perf/");
    steps.iter().map(|step| step.as_object().unwrap().clone().into_iter().filter(is_stable).collect()).collect()
}

fn prompts_and_ground_truths(rows: &[Value]) -> Vec<[&Value; 2]> {
    rows.iter().map(|row| [&row["prompt"], &row["reward_model"]["ground_truth"]]).collect()
}

/// Returns a proptest configuration that runs the same cases every time.
fn seeded_proptest_config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Reads a data file of the sandbox with the default column names.
fn rows(sandbox: &Sandbox, file: &str) -> Vec<rlhf_data::Row> {
    rlhf_data::read_rows(sandbox.path(file).to_str().unwrap(), &rlhf_data::ColumnOptions::default()).unwrap()
}
