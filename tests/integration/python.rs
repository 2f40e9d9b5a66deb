//! What transformers and peft make of our exports.

use std::collections::HashMap;
use std::process::Command;

use candle_core::Tensor;
use rlhf_model::{Gradients, Head, Lora, Model, Options, Pack, Sequence, Training};
use serde_json::json;

use crate::ONLINE;
use crate::common::{Sandbox, repository, succeed};

fn python(sandbox: &Sandbox, script: &str, folders: &[String]) {
    let mut command = Command::new(repository("benches/peers/run"));
    let output =
        succeed(command.current_dir(sandbox.path("")).arg(repository("tests/python").join(script)).args(folders));
    assert_eq!(output.stdout.matches("agrees").count(), folders.len(), "{}", output.stdout);
}

#[test]
#[ignore = "needs Python with transformers, and downloads SmolLM2 and distilgpt2"]
fn transformers_loads_each_export_and_reproduces_its_log_probabilities() {
    let mut sandbox = Sandbox::new();
    sandbox.env.clear();
    let tiny = ["llama", "llama3", "qwen2", "qwen3", "gpt2"].map(|name| format!("model.path=models/{name}"));
    let lora = ["qwen3", "gpt2"].map(|name| format!("model.path=models/{name} model.lora_rank=4"));
    let real = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
        .map(|name| format!("model.path={name} actor.lr=1e-4"));
    let mut runs = Vec::new();
    for (settings, number) in tiny.iter().chain(&lora).chain(&real).zip(1..) {
        let run = format!("run{number}");
        sandbox.train(&run, &format!("{ONLINE} {settings}"));
        let prompts = "data.train_files=inputs/clean.parquet data.max_response_length=8";
        sandbox.run(&format!("rollout model.path={run}/model {prompts} --out {run}/sampled.parquet"));
        runs.push(run);
    }
    python(&sandbox, "check_export.py", &runs);
}

#[test]
#[ignore = "needs Python with peft"]
fn lora_gradients_equal_pefts() {
    let (sandbox, mut folders) = (Sandbox::new(), Vec::new());
    let tokens: Vec<u32> = (0..40).map(|at| at * 37 % 384).collect();
    let weights: Vec<f32> = (1..40).map(|at| (at as f32).sin()).collect();
    let pack = Pack::new(&[Sequence { prompt: &tokens[..1], response: &tokens[1..] }], true).unwrap();
    for (name, head, targets) in [
        ("llama", Head::Language, &["q_proj", "mlp.down_proj"][..]),
        ("qwen3", Head::Language, &["all-linear"]),
        ("gpt2", Head::Language, &["all-linear"]),
        ("llama_critic", Head::Value, &["all-linear"]),
    ] {
        let lora = Lora { rank: 3, alpha: 5.0, targets: targets.iter().map(ToString::to_string).collect(), seed: 0 };
        let base = format!("models/{name}");
        let model = Model::load(&sandbox.path(&base), Options::new(head, Training::Lora(lora))).unwrap();
        // The second matrices start at zero, which would leave the first ones no gradient.
        for value in model.parameters().iter().filter(|p| p.name.contains("lora_B")).map(|p| &p.value) {
            let values =
                Tensor::from_iter((0..value.elem_count()).map(|at| 0.1 * (at as f32).cos()), value.device()).unwrap();
            model.kernels().add(value, &values.reshape(value.shape()).unwrap()).unwrap();
        }
        let gradients = Gradients::zeros(model.parameters()).unwrap();
        match head {
            Head::Language => {
                model.policy_pass(&pack, 1.0).unwrap().backward(&weights, &[0.0; 39], &gradients).unwrap()
            }
            _ => model.value_pass(&pack).unwrap().backward(&weights, &gradients).unwrap(),
        }
        sandbox.write(&format!("{name}/case.json"), json!({"tokens": tokens, "weights": weights}).to_string());
        model.save_adapter(&sandbox.path(name), &base).unwrap();
        let named: HashMap<_, _> =
            gradients.of(model.parameters()).map(|(p, gradient)| (p.name.clone(), gradient.clone())).collect();
        candle_core::safetensors::save(&named, sandbox.path(name).join("gradients.safetensors")).unwrap();
        folders.push(name.to_owned());
    }
    python(&sandbox, "check_lora_gradients.py", &folders);
}
