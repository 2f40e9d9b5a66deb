//! Tests of what `scripts/install --cuda` installs: an `rlhf` that hands over to the CUDA binary if there is a GPU.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::{count, relative_update_error, resize, take_trace, with_wide_model};
use crate::OFFLINE;
use crate::common::{Output, Sandbox, column, repository, succeed};

fn run_binary(sandbox: &Sandbox, binary: &Path, arguments: &str) -> Output {
    let mut command = Command::new(binary);
    succeed(command.current_dir(sandbox.path("")).args(arguments.split_whitespace()).envs(sandbox.env.clone()))
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn rlhf_hands_over_to_the_cuda_binary_or_says_why_it_cannot() {
    let mut sandbox = Sandbox::new().on_emulated_gpu();
    let installed = sandbox.emulator_folder().with_file_name("installed/bin/rlhf");
    let job = format!("train --dry-run {OFFLINE}");
    let stderr = run_binary(&sandbox, &installed, &format!("{job} gpu.self_check=off")).stderr;
    assert!(stderr.contains("Emulated H100"), "{stderr}");
    assert!(!stderr.contains("using the CPU"), "{stderr}");
    let libraries = succeed(Command::new("ldd").arg(installed.with_file_name("rlhf-cuda"))).stdout;
    assert!(
        libraries.lines().filter(|line| line.contains("libcublas")).all(|item| item.contains("lib/rlhf-cuda/")),
        "{libraries}"
    );
    let stale = sandbox.command(&job).env("RLHF_HANDED_OVER_BY", "other sources").output().unwrap();
    assert!(!stale.status.success());
    assert!(String::from_utf8_lossy(&stale.stderr).contains("scripts/install again"));

    let stderr = run_binary(&sandbox, env!("CARGO_BIN_EXE_rlhf").as_ref(), &job).stderr;
    assert!(stderr.contains("this machine has a GPU"), "{stderr}");
    assert!(stderr.contains("scripts/install --cuda"), "{stderr}");
    sandbox.env.push(("EMULATED_DRIVER", "12080".into()));
    assert!(run_binary(&sandbox, &installed, &job).stderr.contains("driver is too old"));
    sandbox.env.push(("EMULATED_GPUS", "0".into()));
    let stderr = run_binary(&sandbox, &installed, &job).stderr;
    assert!(stderr.contains("thread"), "{stderr}");
    assert!(!stderr.contains("GPU"), "{stderr}");
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn the_gsm8k_recipe_runs_through_the_install_and_agrees_with_the_cpu() {
    let sandbox = with_wide_model("qwen2", 2);
    resize(&sandbox, "wide", &json!({"max_position_embeddings": 1024, "tie_word_embeddings": false}));
    assert_recipe_agrees(
        &sandbox,
        "wide",
        "plugins.reward=regex:pattern=0 actor.mini_batch_size=2 actor.epochs=2",
        "bfloat16",
    );
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn slow_cuda_the_gsm8k_recipe_agrees_with_the_cpu_on_a_moe_model_with_the_delta_rule() {
    let sandbox = Sandbox::new().on_emulated_gpu();
    let folder = sandbox.add_family("qwen3_5_moe");
    resize(&sandbox, &folder, &json!({"head_dim": 64}));
    // In bfloat16 this model samples different tokens, even on the CPU, so the comparison is in float32. There is one
    // update only, since in later ones the CPU would recompute the routes.
    let one_update = "plugins.reward=regex:pattern=^(?:..)*$ actor.mini_batch_size=4 actor.epochs=1";
    assert_recipe_agrees(&sandbox, &folder, one_update, "float32");
}

/// Runs one step of the GSM8K recipe on the GPU in bfloat16, and then compares the GPU in `precision` with the CPU.
/// Top-k is 2, since the runs would diverge if rounding changed a sampled token.
fn assert_recipe_agrees(sandbox: &Sandbox, model: &str, extra: &str, precision: &str) {
    let job = format!(
        "train {} --plugin gae --plugin low_var_kl model.path={model} data.train_files=inputs/clean.parquet \
         data.val_files=[] data.batch_size=4 data.max_response_length=8 trainer.steps=1 critic.warmup=0 \
         rollout.top_k=2 actor.lr=1e-3 actor.eps=1e-2 {extra}",
        repository("examples/gsm8k-ppo.yaml").display()
    );
    let installed = sandbox.emulator_folder().with_file_name("installed/bin/rlhf");
    let stderr = run_binary(sandbox, &installed, &format!("{job} --out gpu gpu.self_check=off")).stderr;
    assert!(stderr.contains("in bfloat16"), "{stderr}");
    assert!(!stderr.contains("reference path"), "{stderr}");
    let trace = take_trace(sandbox);
    let steps = &trace[trace.iter().position(|line| line == "push gen").unwrap()..];
    assert!(count(steps, "graph") >= 7);
    assert!(count(steps, "kernel flash_64") > 0);

    let gpu = if precision == "bfloat16" { "gpu" } else { precision };
    if gpu != "gpu" {
        run_binary(sandbox, &installed, &format!("{job} --out {gpu} gpu.self_check=off precision={precision}"));
    }
    run_binary(sandbox, &installed, &format!("{job} --out cpu device=cpu"));
    assert!((0.1..0.9).contains(&column(&sandbox.metrics("cpu"), "critic/score/mean")[0]), "there is nothing to learn");
    for name in ["critic/score/mean", "actor/entropy", "actor/grad_norm", "critic/grad_norm"] {
        let [got, want] = [gpu, "cpu"].map(|out| column(&sandbox.metrics(out), name)[0]);
        assert!((got - want).abs() <= 0.03 * want, "{name} is {got}, not {want}");
    }
    let error = relative_update_error(sandbox, &format!("{gpu}/model"), "cpu/model", model);
    assert!(error < 0.05, "off by {error}");
}
