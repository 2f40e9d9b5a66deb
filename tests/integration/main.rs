//! Invariants of the runtime, and the real binary as users meet it. Tests that need the hub, Python, MPI, Chromium,
//! `make` or nvcc are ignored unless asked for.

mod ablate;
mod adapters;
mod agents;
mod algorithms;
mod checkpoints;
#[path = "../common.rs"]
mod common;
mod cuda;
mod data;
mod defaults;
mod devices;
mod distributed;
mod families;
mod formats;
mod guards;
mod hub;
mod lag;
mod layouts;
mod manual;
mod memory;
mod mixing;
mod models;
mod objectives;
mod packages;
mod planning;
mod plugins;
mod python;
mod recipes;
mod rewards;
mod row_contents;
mod runtime;
mod server;
mod settings;
mod sweep;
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

/// Online training of a tiny model. Its random answers seldom hold the right number, so it is rewarded for an `e`.
/// Adam's epsilon is large, so that rounding in small gradients is not amplified.
const ONLINE: &str = "model.path=models/llama data.train_files=builtin:arithmetic/train data.batch_size=4 rollout.n=3 \
    data.max_response_length=8 trainer.steps=2 actor.lr=1e-2 actor.eps=1e-2 critic.lr=1e-2 critic.eps=1e-2 \
    plugins.reward=regex:pattern=e";

/// The same on 48 stored rows.
const OFFLINE: &str = "model.path=models/llama data.train_files=inputs/offline/text.parquet data.batch_size=16 \
    trainer.steps=2 actor.lr=1e-2 actor.eps=1e-2 critic.lr=1e-2 critic.eps=1e-2";

const PAIRS: &str = "model.path=models/llama data.train_files=objectives/dpo/data.jsonl data.batch_size=4 \
    trainer.steps=2 actor.lr=1e-2 actor.eps=1e-2";

const VAL: &str = "data.val_files=builtin:arithmetic/test";

fn without_timing(steps: &[Value]) -> Vec<Vec<(String, Value)>> {
    let is_stable = |(name, _): &(String, Value)| !name.starts_with("timing") && !name.starts_with("perf/");
    steps.iter().map(|step| step.as_object().unwrap().clone().into_iter().filter(is_stable).collect()).collect()
}

/// Each row's prompt and ground truth.
fn essentials(rows: &[Value]) -> Vec<[&Value; 2]> {
    rows.iter().map(|row| [&row["prompt"], &row["reward_model"]["ground_truth"]]).collect()
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn rows(sandbox: &Sandbox, file: &str) -> Vec<rlhf_data::Row> {
    rlhf_data::read_rows(sandbox.path(file).to_str().unwrap(), &rlhf_data::Columns::default()).unwrap()
}
