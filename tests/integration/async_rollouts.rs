//! Tests of asynchronous rollouts (`rollout.lag`). The step number alone decides which weights sample a batch, so
//! results do not depend on timing.

use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::ONLINE;
use crate::checkpoints::{assert_kills_change_nothing, assert_same_run, start, stateful, steps_logged};
use crate::common::{Sandbox, column, json_lines, number, repository, succeed};
use crate::distributed::{assert_close, with_mpich};

const STALENESS: &str = "training/staleness";
const REPLAYED: &str = "training/replayed_route_tokens";

/// Returns the text of each response of one step, for a run that had `rollout.dump_dir=RUN/dump`.
fn responses(sandbox: &Sandbox, run: &str, step: usize) -> Vec<Value> {
    json_lines(&sandbox.read(&format!("{run}/dump/{step}.jsonl"))).iter().map(|line| line["output"].clone()).collect()
}

#[test]
fn a_batch_is_sampled_with_the_weights_of_lag_steps_before() {
    let sandbox = Sandbox::new();
    let train = |out: &str, extra: &str| {
        sandbox.train(
            out,
            &format!("{ONLINE} --plugin grpo actor.lr=0.1 trainer.steps=4 rollout.dump_dir={out}/dump {extra}"),
        )
    };
    let steps = train("lagging", "rollout.lag=2 checkpoint.every=1");
    train("still", "actor.lr=0");
    assert_eq!(column(&steps, STALENESS), [0.0, 1.0, 2.0, 2.0]);
    for step in 1..=3 {
        assert_eq!(responses(&sandbox, "lagging", step), responses(&sandbox, "still", step));
    }
    train("after_one", "actor.lr=0 model.path=lagging/checkpoints/step-000001/actor");
    assert_eq!(responses(&sandbox, "lagging", 4), responses(&sandbox, "after_one", 4));
    assert_ne!(responses(&sandbox, "lagging", 4), responses(&sandbox, "still", 4));

    // The PPO ratio is against the current policy, and importance weights correct for the older one that sampled.
    assert_eq!(column(&steps, "actor/ppo_kl"), [0.0; 4]);
    let weight_std = column(&steps, "rollout_corr/rollout_is_std");
    assert_eq!(weight_std[0], 0.0, "{weight_std:?}");
    assert!(weight_std[1..].iter().all(|&item| item > 0.01), "{weight_std:?}");
    let plain = train("plain", "rollout.lag=2 algorithm.importance=off");
    assert!(plain[1].get("rollout_corr/rollout_is_std").is_none());
    assert!(!sandbox.has_same_weights("plain/model", "lagging/model"));
    assert_eq!(column(&plain, "actor/ppo_kl"), [0.0; 4]);
}

#[test]
fn resumed_equals_uninterrupted() {
    let sandbox = Sandbox::new();
    for (name, settings) in [
        ("ppo", format!("{} rollout.lag=2", stateful())),
        ("lora", format!("{} model.lora_rank=2 precision=bfloat16 rollout.lag=1 --plugin remax", stateful())),
        ("refilled", format!("{ONLINE} --plugin grpo algorithm.filter_groups.enable=true rollout.n=2 rollout.lag=1")),
    ] {
        let [whole, parts] = ["whole", "parts"].map(|way| format!("{name}_{way}"));
        sandbox.train(&whole, &format!("{settings} trainer.steps=7"));
        // The second part is limited to one epoch, so it must not sample beyond its own end.
        for length in ["trainer.steps=1", "trainer.steps=3 trainer.epochs=1", "trainer.steps=4", "trainer.steps=7"] {
            sandbox.train(&parts, &format!("{settings} {length}"));
        }
        assert_same_run(&sandbox, &whole, &parts);
    }
}

#[test]
fn a_run_killed_at_20_random_moments_ends_with_the_same_bytes() {
    assert_kills_change_nothing(20, "rollout.lag=1 val.every=7");
}

#[test]
fn sigterm_waits_for_the_rollouts_in_flight() {
    let sandbox = Sandbox::new();
    let settings = format!("{ONLINE} --plugin grpo rollout.lag=2 trainer.steps=60 data.max_response_length=32");
    sandbox.train("whole", &settings);
    for _ in 0..4 {
        let mut child = start(&sandbox, "stopped", &settings, steps_logged(&sandbox, "stopped") + 3);
        kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(143));
    }
    sandbox.train("stopped", &settings);
    assert_same_run(&sandbox, "whole", "stopped");
}

#[test]
fn a_rollback_discards_the_queued_rollouts() {
    let sandbox = Sandbox::new();
    let job = format!("{ONLINE} rollout.lag=2 actor.lr=1 guard.rollback=true guard.max_rollbacks=9");
    let steps = sandbox.train("whole", &format!("{job} trainer.steps=8"));
    let rolled_back = Vec::from_iter(sandbox.events("whole", "rollback").into_iter().map(|(step, _)| step as usize));
    let since = |step: usize| step - 1 - rolled_back.iter().rfind(|&&index| index < step).unwrap_or(&0);
    assert_eq!(column(&steps, STALENESS), Vec::from_iter((1..=8).map(|step| since(step).min(2) as f64)));
    assert!(rolled_back.iter().any(|&step| step < 8), "{rolled_back:?}");
    assert!(column(&steps, STALENESS).contains(&2.0), "{rolled_back:?}");
    for steps in 1..=8 {
        sandbox.train("parts", &format!("{job} trainer.steps={steps}"));
    }
    assert_same_run(&sandbox, "whole", "parts");
}

#[test]
fn a_branch_with_other_settings_samples_its_own_batches() {
    let sandbox = Sandbox::new();
    let job = format!("{ONLINE} --plugin grpo rollout.lag=1");
    sandbox.train("trunk", &job);
    let branch = format!("{job} trainer.steps=3 checkpoint.resume_from=trunk/checkpoints/step-000002");
    assert_eq!(number(&sandbox.train("same", &branch)[0], STALENESS), 1.0);
    assert_eq!(number(&sandbox.train("other", &format!("{branch} rollout.n=2"))[0], STALENESS), 0.0);
    sandbox.run_expecting_error(&format!("train --out trunk {job} rollout.lag=0 trainer.steps=3"), &["rollout.lag=1"]);
    sandbox.run_expecting_error(&format!("train {job} rollout.lag=65"), &["rollout.lag=65", "64"]);
}

#[test]
fn batches_that_were_stored_in_format_version_1_are_trained_on() {
    let sandbox = Sandbox::new();
    succeed(Command::new("cp").current_dir(sandbox.path("")).args(["-R", "v1/lagging", "run"]));
    let settings = "v1/lagging/config.yaml trainer.steps=4";
    let [resumed, whole] = ["run", "whole"].map(|out| sandbox.train(out, settings));
    assert_eq!(column(&resumed, STALENESS), column(&whole[4 - resumed.len()..], STALENESS));
    sandbox.assert_same_update("run/model", &sandbox.weights("whole/model"), "models/llama");
}

/// The learning rate is so high that by the second step the routers would choose other experts than the sampler did.
#[test]
fn the_trainer_replays_the_asynchronous_samplers_routes_and_a_checkpoint_keeps_them() {
    let sandbox = Sandbox::new();
    let folder = sandbox.add_family("qwen3_moe");
    let job = format!("{ONLINE} model.path={folder} --plugin grpo rollout.lag=1 actor.lr=0.3 trainer.steps=3");
    let whole = sandbox.train("whole", &job);
    for step in &whole {
        let sampled = 12.0 * (number(step, "response_length/mean") - 1.0);
        assert!(number(step, REPLAYED) > sampled, "{step}");
    }
    sandbox.train("parts", &format!("{job} trainer.steps=1"));
    sandbox.train("parts", &job);
    assert_same_run(&sandbox, "whole", "parts");

    // This run gets the same second batch, sampled with the same weights, but has no routes for it.
    sandbox.train("first", &format!("{job} trainer.steps=1"));
    forget_stored_routes(&sandbox, "first/checkpoints/step-000001");
    let without = sandbox.train("first", &job);
    assert!(without[1].get(REPLAYED).is_none());
    assert_eq!(without[1]["response_length/mean"], whole[1]["response_length/mean"]);
    assert_ne!(without[1]["actor/entropy"], whole[1]["actor/entropy"]);
}

/// Renames the `routes` field in a checkpoint's queued batch, which makes it read like one of format version 1.
fn forget_stored_routes(sandbox: &Sandbox, checkpoint: &str) {
    let path = sandbox.path(checkpoint).join("ahead.cbor");
    let mut bytes = std::fs::read(&path).unwrap();
    let index = bytes.windows(6).position(|name| name == b"routes").unwrap();
    bytes[index] = b'_';
    std::fs::write(&path, bytes).unwrap();
    let names =
        Vec::from_iter(sandbox.read(&format!("{checkpoint}/SHA256SUMS")).lines().map(|item| item[66..].to_owned()));
    let sums = succeed(Command::new("sha256sum").args(names).current_dir(sandbox.path(checkpoint))).stdout;
    sandbox.write(&format!("{checkpoint}/SHA256SUMS"), sums);
}

#[test]
fn batches_that_were_stored_in_format_version_2_are_trained_on_with_their_routes() {
    let sandbox = Sandbox::new();
    sandbox.add_family("qwen3_moe");
    succeed(Command::new("cp").arg("-R").arg(repository("tests/data/v2/lagging")).arg(sandbox.path("run")));
    sandbox.write("stored.yaml", sandbox.read("run/config.yaml"));
    let [resumed, whole] = ["run", "whole"].map(|out| sandbox.train(out, "stored.yaml trainer.steps=3"));
    assert_eq!(column(&resumed, REPLAYED), column(&whole, REPLAYED));
    sandbox.assert_same_update("run/model", &sandbox.weights("whole/model"), "families/qwen3_moe");
}

#[test]
#[ignore = "needs MPI"]
fn asynchronous_rollouts_give_the_same_result_under_any_layout_and_resume_across_layouts() {
    let sandbox = with_mpich();
    let folder = sandbox.add_family("qwen3_moe");
    let job = format!(
        "{ONLINE} model.path={folder} --plugin grpo --plugin low_var_kl rollout.lag=1 actor.micro_batch_size=2"
    );
    sandbox.train("one", &format!("{job} trainer.steps=6"));
    let layouts = [
        "4 --plugin tensor_parallel --plugin fsdp",
        "2 --plugin expert_parallel",
        "3 --plugin fsdp:gather_for_sampling=false",
    ];
    for (part, layout) in (1..).zip(layouts) {
        sandbox.train("moved", &format!("{job} trainer.steps={} --ranks {layout}", 2 * part));
    }
    assert_close(&sandbox, "moved", "one", &folder);
}
