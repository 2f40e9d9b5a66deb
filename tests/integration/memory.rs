//! Memory stays within bounds. The trainer never hands memory back, so what it holds after a step is its peak.

use candle_core::{DType, Device, Tensor};
use serde_json::json;

use crate::common::{Sandbox, number};
use crate::{OFFLINE, ONLINE};

const HELD: &str = "perf/cpu_memory_used_gb";

fn write_long_rows(sandbox: &Sandbox, count: usize, length: usize) {
    let row = |at: usize| json!({"prompt_ids": [3 + at % 380], "response_ids": (0..length).map(|token| (at + token * 7) % 384).collect::<Vec<_>>(), "reward": at % 2});
    sandbox.write_rows("rows.jsonl", (0..count).map(row));
}

/// All the logits at once would take 2.5 GB.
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
    let held = number(&sandbox.train("run", &format!("{OFFLINE} {settings}"))[1], HELD);
    assert!(held < 1.0, "{held} GB");
}

#[test]
fn memory_is_flat_over_500_steps() {
    let steps = Sandbox::new().train("run", &format!("{ONLINE} --plugin low_var_kl trainer.steps=500 actor.lr=1e-5"));
    let [early, late] = [49, 499].map(|step| number(&steps[step], HELD));
    assert!(late - early < 0.01, "from {early} to {late} GB");
}

/// The activations of the larger batch, all at once, would take 0.2 GB more.
#[test]
fn ten_times_the_batch_takes_no_more_activation_memory() {
    let sandbox = Sandbox::new();
    write_long_rows(&sandbox, 160, 256);
    let [small, large] = [16, 160].map(|size| {
        number(
            &sandbox.train(&size.to_string(), &format!("{OFFLINE} data.train_files=rows.jsonl data.batch_size={size}"))
                [1],
            HELD,
        )
    });
    assert!(large - small < 0.02, "{small} and {large} GB");
}

#[test]
fn a_job_that_cannot_fit_is_refused_before_loading_with_settings_that_fit() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    sandbox.write("model/model.safetensors", "never read");
    sandbox.edit_json("model/config.json", |config| {
        (config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]) =
            (4096.into(), 11_008.into(), 32.into());
    });
    let train = format!("train {OFFLINE} model.path=model trainer.memory_gb=40");
    let message = sandbox.refuse(&train, &["40.0 GB is available", "model.lora_rank=16"]);
    let (remedy, _) = message.lines().last().unwrap().split_once('(').unwrap();
    sandbox.refuse(&format!("{train} {remedy}"), &["cannot load the model"]);
}

#[test]
fn the_token_budget_is_stored_and_outlasts_a_change_of_machine() {
    let mut sandbox = Sandbox::new();
    for threads in ["8", "1"] {
        sandbox.env.push(("RAYON_NUM_THREADS", threads.into()));
        sandbox.train("run", OFFLINE);
        assert!(sandbox.read("run/config.yaml").contains("max_tokens: 2048"));
    }
}
