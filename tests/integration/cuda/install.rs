//! What `scripts/install --cuda` leaves: `rlhf`, which hands over to the CUDA binary where there is a GPU.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::{count, error, resize, take_trace, with_wide_model};
use crate::OFFLINE;
use crate::common::{Output, Sandbox, column, repository, succeed};

fn run(sandbox: &Sandbox, binary: &Path, arguments: &str) -> Output {
    let mut command = Command::new(binary);
    succeed(command.current_dir(sandbox.path("")).args(arguments.split_whitespace()).envs(sandbox.env.clone()))
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn rlhf_hands_over_where_it_can_and_else_says_why_not() {
    let mut sandbox = Sandbox::new().on_emulated_gpu();
    let installed = sandbox.emulator().with_file_name("installed/bin/rlhf");
    let job = format!("train --dry-run {OFFLINE}");
    let notes = run(&sandbox, &installed, &format!("{job} gpu.self_check=off")).stderr;
    assert!(notes.contains("Emulated H100") && !notes.contains("using the CPU"), "{notes}");
    let libraries = succeed(Command::new("ldd").arg(installed.with_file_name("rlhf-cuda"))).stdout;
    assert!(
        libraries.lines().filter(|line| line.contains("libcublas")).all(|it| it.contains("lib/rlhf-cuda/")),
        "{libraries}"
    );
    let stale = sandbox.command(&job).env("RLHF_HANDED_OVER_BY", "other sources").output().unwrap();
    assert!(!stale.status.success() && String::from_utf8_lossy(&stale.stderr).contains("scripts/install again"));

    let notes = run(&sandbox, env!("CARGO_BIN_EXE_rlhf").as_ref(), &job).stderr;
    assert!(notes.contains("this machine has a GPU") && notes.contains("scripts/install --cuda"), "{notes}");
    sandbox.env.push(("EMULATED_DRIVER", "12080".into()));
    assert!(run(&sandbox, &installed, &job).stderr.contains("driver is too old"));
    sandbox.env.push(("EMULATED_GPUS", "0".into()));
    let notes = run(&sandbox, &installed, &job).stderr;
    assert!(notes.contains("thread") && !notes.contains("GPU"), "{notes}");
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
fn the_gsm8k_recipe_agrees_with_the_cpu_on_a_mixture_of_experts_with_the_delta_rule() {
    let sandbox = Sandbox::new().on_emulated_gpu();
    let folder = sandbox.add_family("qwen3_5_moe");
    resize(&sandbox, &folder, &json!({"head_dim": 64}));
    // In bfloat16 this model samples other tokens, on the CPU too. In later updates the CPU would route anew.
    let one_update = "plugins.reward=regex:pattern=^(?:..)*$ actor.mini_batch_size=4 actor.epochs=1";
    assert_recipe_agrees(&sandbox, &folder, one_update, "float32");
}

/// One step with few choices, since a token that rounding flips would part the two runs. It always runs in bfloat16.
fn assert_recipe_agrees(sandbox: &Sandbox, model: &str, more: &str, compared_in: &str) {
    let job = format!(
        "train {} --plugin gae --plugin low_var_kl model.path={model} data.train_files=inputs/clean.parquet \
         data.val_files=[] data.batch_size=4 data.max_response_length=8 trainer.steps=1 critic.warmup=0 \
         rollout.top_k=2 actor.lr=1e-3 actor.eps=1e-2 {more}",
        repository("examples/gsm8k-ppo.yaml").display()
    );
    let installed = sandbox.emulator().with_file_name("installed/bin/rlhf");
    let notes = run(sandbox, &installed, &format!("{job} --out gpu gpu.self_check=off")).stderr;
    assert!(notes.contains("in bfloat16") && !notes.contains("reference path"), "{notes}");
    let trace = take_trace(sandbox);
    let steps = &trace[trace.iter().position(|line| line == "push gen").unwrap()..];
    assert!(count(steps, "graph") >= 7 && count(steps, "kernel flash_64") > 0);

    let gpu = if compared_in == "bfloat16" { "gpu" } else { compared_in };
    if gpu != "gpu" {
        run(sandbox, &installed, &format!("{job} --out {gpu} gpu.self_check=off precision={compared_in}"));
    }
    run(sandbox, &installed, &format!("{job} --out cpu device=cpu"));
    assert!((0.1..0.9).contains(&column(&sandbox.metrics("cpu"), "critic/score/mean")[0]), "there is nothing to learn");
    for name in ["critic/score/mean", "actor/entropy", "actor/grad_norm", "critic/grad_norm"] {
        let [got, want] = [gpu, "cpu"].map(|out| column(&sandbox.metrics(out), name)[0]);
        assert!((got - want).abs() <= 0.03 * want, "{name} is {got}, not {want}");
    }
    let error = error(sandbox, &format!("{gpu}/model"), "cpu/model", model);
    assert!(error < 0.05, "off by {error}");
}
