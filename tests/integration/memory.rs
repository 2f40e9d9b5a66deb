//! Memory use stays within bounds. The trainer never returns memory to the system, so its use after a step is its peak.

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};

use crate::common::{Sandbox, number, repository};
use crate::{OFFLINE, ONLINE};

const MEMORY_USED: &str = "perf/cpu_memory_used_gb";

fn write_long_rows(sandbox: &Sandbox, count: usize, length: usize) {
    let row = |index: usize| {
        json!({
            "prompt_ids": [3 + index % 380],
            "response_ids": (0..length).map(|token| (index + token * 7) % 384).collect::<Vec<_>>(),
            "reward": index % 2,
        })
    };
    sandbox.write_rows("rows.jsonl", (0..count).map(row));
}

/// Materializing all the logits would take 2.5 GB.
#[test]
fn a_vocabulary_of_150_000_trains_on_4096_tokens_in_under_1_gb() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    sandbox.edit_json("model/config.json", |config| config["vocab_size"] = 150_000.into());
    let embedding = Tensor::full(0.01f32, (150_000, 64), &Device::Cpu).unwrap().to_dtype(DType::F32).unwrap();
    sandbox.edit_weights("model", |weights| drop(weights.insert("model.embed_tokens.weight".into(), embedding)));
    write_long_rows(&sandbox, 8, 512);
    let settings =
        "model.path=model data.train_files=rows.jsonl data.batch_size=8 actor.max_tokens=4096 --plugin low_var_kl";
    let used = number(&sandbox.train("run", &format!("{OFFLINE} {settings}"))[1], MEMORY_USED);
    assert!(used < 1.0, "{used} GB");
}

#[test]
fn memory_is_flat_over_500_steps() {
    let steps = Sandbox::new().train("run", &format!("{ONLINE} --plugin low_var_kl trainer.steps=500 actor.lr=1e-5"));
    let [early, late] = [49, 499].map(|step| number(&steps[step], MEMORY_USED));
    assert!(late - early < 0.01, "from {early} to {late} GB");
}

/// Keeping the activations of the whole larger batch would take 0.2 GB more.
#[test]
fn ten_times_the_batch_takes_no_more_activation_memory() {
    let sandbox = Sandbox::new();
    write_long_rows(&sandbox, 160, 256);
    let [small, large] = [16, 160].map(|size| {
        let job = format!("{OFFLINE} data.train_files=rows.jsonl data.batch_size={size}");
        let steps = sandbox.train(&size.to_string(), &job);
        number(&steps[1], MEMORY_USED)
    });
    assert!(large - small < 0.02, "{small} and {large} GB");
}

#[test]
fn a_job_that_cannot_fit_is_rejected_before_loading_with_settings_that_would_fit() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    sandbox.write("model/model.safetensors", "never read");
    sandbox.edit_json("model/config.json", |config| {
        config["hidden_size"] = 4096.into();
        config["intermediate_size"] = 11_008.into();
        config["num_hidden_layers"] = 32.into();
    });
    let train = format!("train {OFFLINE} model.path=model trainer.memory_gb=40");
    let message = sandbox.run_expecting_error(&train, &["40.0 GB is available", "model.lora_rank=16"]);
    let (remedy, _) = message.lines().last().unwrap().split_once('(').unwrap();
    sandbox.run_expecting_error(&format!("{train} {remedy}"), &["cannot load the model"]);
}

#[test]
fn automatic_sizes_shrink_to_fit_the_memory_and_are_printed() {
    let sandbox = Sandbox::new();
    let job = format!("plan model.path={} data.max_response_length=4096", repository("examples/shapes/7b").display());
    let sizes = |extra: &str| {
        let report = sandbox.run(&format!("{job} {extra}")).stdout;
        assert!(report.contains("It fits"), "{report}");
        report.lines().find(|line| line.starts_with("sizes:")).unwrap().to_owned()
    };
    let gpu = "device=cuda model.lora_rank=16 --plugin grpo rollout.n=4";
    for (extra, fragment) in [
        (
            format!("{gpu} trainer.memory_gb=140"),
            "actor.max_tokens=16384 actor.recompute=false rollout.max_sequences=1024",
        ),
        (format!("{gpu} trainer.memory_gb=80"), "actor.max_tokens=4096 actor.recompute=false"),
        (format!("{gpu} trainer.memory_gb=32"), "actor.max_tokens=8192 actor.recompute=true rollout.max_sequences=640"),
        (format!("{gpu} trainer.memory_gb=24"), "actor.recompute=true"),
        (format!("{gpu} trainer.memory_gb=80 actor.max_tokens=16000"), "actor.max_tokens=16000 actor.recompute=true"),
        (format!("{gpu} trainer.memory_gb=140 actor.recompute=true"), "actor.recompute=true"),
        ("device=cpu data.batch_size=8 trainer.memory_gb=400".into(), "critic.recompute=false"),
        ("device=cpu data.batch_size=8 trainer.memory_gb=230".into(), "critic.recompute=true"),
    ] {
        assert!(sizes(&extra).contains(fragment), "{extra}: {}", sizes(&extra));
    }
    let stderr = sandbox.run(&format!("train --out run {ONLINE} actor.recompute=auto")).stderr;
    assert!(stderr.contains("actor.recompute=false"), "{stderr}");
    assert!(sandbox.read("run/config.yaml").contains("recompute: false"), "{stderr}");
}

#[test]
fn the_plan_counts_the_memory_of_the_batch() {
    let sandbox = Sandbox::new();
    let job = format!("{ONLINE} --plugin grpo data.batch_size=64 rollout.n=1024 trainer.steps=1");
    let job = format!("{job} data.max_response_length=1");
    let plan: Value = serde_json::from_str(&sandbox.run(&format!("plan --json {job}")).stdout).unwrap();
    let planned = number(&plan["memory_gb"], "peak");
    let used = number(&sandbox.train("run", &job)[0], MEMORY_USED);
    assert!((planned / used - 1.0).abs() < 0.15, "{planned} GB were planned, and {used} held");
    sandbox.run_expecting_error(&format!("train {job} trainer.memory_gb={}", used * 0.7), &["this job needs about"]);
}

#[test]
fn the_token_budget_is_stored_and_survives_a_change_in_the_number_of_threads() {
    let mut sandbox = Sandbox::new();
    for threads in ["8", "1"] {
        sandbox.env.push(("RAYON_NUM_THREADS", threads.into()));
        sandbox.train("run", OFFLINE);
        assert!(sandbox.read("run/config.yaml").contains("max_tokens: 2048"));
    }
}
