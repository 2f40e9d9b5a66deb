//! Invariants of the runtime, and the real binary as users meet it. Tests that need the hub, Python or `make` are
//! ignored unless asked for.

mod ablate;
mod algorithms;
#[path = "../common.rs"]
mod common;
mod data;
mod memory;
mod models;
mod plugins;
mod python;
mod runtime;
mod settings;
mod tokens;
mod training;

use common::Sandbox;
use proptest::test_runner::{Config, RngSeed};

/// Online training of a tiny model. Its random answers seldom hold the right number, so it is rewarded for an `e`.
/// Adam's epsilon is large, so that rounding in small gradients is not amplified.
const ONLINE: &str = "model.path=models/llama data.train_files=builtin:arithmetic/train data.batch_size=4 rollout.n=3 \
    data.max_response_length=8 trainer.steps=2 actor.lr=1e-2 actor.eps=1e-2 critic.lr=1e-2 critic.eps=1e-2 \
    plugins.reward=regex:pattern=e";

/// The same on 48 stored rows.
const OFFLINE: &str = "model.path=models/llama data.train_files=inputs/offline/text.parquet data.batch_size=16 \
    trainer.steps=2 actor.lr=1e-2 actor.eps=1e-2 critic.lr=1e-2 critic.eps=1e-2";

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn rows(sandbox: &Sandbox, file: &str) -> Vec<rlhf_data::Row> {
    rlhf_data::read_rows(sandbox.path(file).to_str().unwrap(), &rlhf_data::Columns::default()).unwrap()
}
