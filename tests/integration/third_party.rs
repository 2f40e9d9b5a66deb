//! Tests against transformers, peft and verl: they load what rlhf exports, and rlhf reproduces what they compute.

use std::collections::HashMap;
use std::process::Command;

use candle_core::Tensor;
use rlhf_model::{Gradients, Head, Lora, Model, ModelOptions, PackedBatch, Sequence, Training};
use serde_json::json;

use crate::common::{Output, Sandbox, json_lines, number, read_json, repository, succeed, torch_python};
use crate::{OFFLINE, ONLINE};

fn run_script(sandbox: &Sandbox, script: &str, arguments: &[String]) -> Output {
    let mut command = torch_python();
    succeed(command.current_dir(sandbox.path("")).arg(repository("tests/python").join(script)).args(arguments))
}

/// Runs a script of `tests/python`, and asserts that it prints `agrees` once for each folder.
fn assert_script_agrees(sandbox: &Sandbox, script: &str, folders: &[String]) {
    let output = run_script(sandbox, script, folders);
    assert_eq!(output.stdout.matches("agrees").count(), folders.len(), "{}", output.stdout);
}

#[test]
#[ignore = "needs Python with transformers"]
fn slow_the_gpu_benchmark_script_keeps_its_results_and_logs_when_a_part_fails() {
    let sandbox = Sandbox::new();
    succeed(
        Command::new("cp").arg("-r").args(["benches/on_gpu.py", "benches/gpu"].map(repository)).arg(sandbox.path("")),
    );
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_rlhf"), sandbox.path("rlhf")).unwrap();
    std::os::unix::fs::symlink(repository("tests/data/reference/families"), sandbox.path("families")).unwrap();
    sandbox.write(
        "peers/torch_ppo.py",
        "print('{\"timing_s/step\": 7}')\nprint('WRONG at first' + '\\n.' * 5000)\nexit(3)",
    );
    let mut script = torch_python();
    let arguments = "on_gpu.py --cpu --out results --only learning families lora_and_lag kernels benchmark peer";
    let output = script.current_dir(sandbox.path("")).args(arguments.split(' ')).output().unwrap();
    assert_eq!(output.status.code(), Some(1));

    let results = read_json(&sandbox.path("results/results.json"));
    for part in ["learning", "families", "lora_and_lag", "kernels", "benchmark"] {
        assert_eq!(results[part]["status"], "passed", "{results:#}");
    }
    assert!(number(&results["kernels"]["05b"]["kernels"]["attend at 64"], "microseconds") > 0.0);
    assert!(number(&results["peer"], "speed (target 4)") > 0.0);
    assert!(results["peer"]["why"].as_str().unwrap().contains("WRONG at first"));
    let logs = succeed(Command::new("tar").arg("-tzf").arg(sandbox.path("results/logs.tar.gz"))).stdout;
    assert!(logs.contains("ours-05b.jsonl"), "{logs}");
    assert_eq!(sandbox.path("results").read_dir().unwrap().count(), 2, "{logs}");
}

#[test]
#[ignore = "needs Python with transformers, and downloads SmolLM2 and distilgpt2"]
fn slow_serial_transformers_loads_each_export_and_reproduces_its_log_probabilities() {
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
    assert_script_agrees(&sandbox, "check_export.py", &runs);
}

#[test]
#[ignore = "needs Python with peft"]
fn slow_lora_gradients_equal_pefts() {
    let sandbox = Sandbox::new();
    let mut folders = Vec::new();
    let tokens: Vec<u32> = (0..40).map(|index| index * 37 % 384).collect();
    let weights: Vec<f32> = (1..40).map(|index| (index as f32).sin()).collect();
    let pack = PackedBatch::new(&[Sequence { prompt: &tokens[..1], response: &tokens[1..] }], true).unwrap();
    for (name, head, targets) in [
        ("llama", Head::Language, &["q_proj", "mlp.down_proj"][..]),
        ("qwen3", Head::Language, &["all-linear"]),
        ("gpt2", Head::Language, &["all-linear"]),
        ("llama_critic", Head::Value, &["all-linear"]),
    ] {
        let lora = Lora::new(3, 5.0, targets.iter().map(ToString::to_string).collect(), 0);
        let base = format!("models/{name}");
        let model = Model::load(&sandbox.path(&base), ModelOptions::new(head, Training::Lora(lora))).unwrap();
        // LoRA's B matrices start at zero, which would give the A matrices no gradient.
        for value in model.parameters().iter().filter(|p| p.name.contains("lora_B")).map(|p| &p.value) {
            let values =
                Tensor::from_iter((0..value.elem_count()).map(|index| 0.1 * (index as f32).cos()), value.device())
                    .unwrap();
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
    assert_script_agrees(&sandbox, "check_lora_gradients.py", &folders);
}

#[test]
#[ignore = "needs Python with peft"]
fn slow_pefts_adapters_give_pefts_log_probabilities() {
    let sandbox = Sandbox::new();
    run_script(&sandbox, "make_adapters.py", &[]);
    for name in ["listed", "pattern", "layers", "all"] {
        let settings = format!("{OFFLINE} model.path={name} data.train_files={name}.jsonl data.batch_size=1");
        let step = &sandbox.train(&format!("run-{name}"), &format!("{settings} --plugin grpo"))[0];
        let extremes = ["min", "max"].map(|end| number(step, &format!("rollout_corr/rollout_is_{end}")));
        assert!(extremes.iter().all(|ratio| (ratio - 1.0).abs() < 1e-4), "{name}: {extremes:?}");
    }
}

#[test]
#[ignore = "needs Python with verl"]
fn slow_bypass_mode_gives_verls_losses_and_gradients() {
    let sandbox = Sandbox::new();
    let cases = json_lines(&run_script(&sandbox, "bypass_losses.py", &[]).stdout);
    assert_eq!(cases.len(), 4);
    // In a group of one, GRPO's advantage is the reward itself.
    let rows =
        "data.train_files=rows.jsonl data.batch_size=4 actor.micro_batch_size=1 --plugin grpo algorithm.bypass=true";
    for (index, case) in cases.iter().enumerate() {
        let step =
            &sandbox.train(&index.to_string(), &format!("{OFFLINE} {rows} {}", case["settings"].as_str().unwrap()))[0];
        for name in case["want"].as_object().unwrap().keys() {
            let got = number(step, name);
            let want = number(&case["want"], name);
            assert!((got - want).abs() <= 1e-4 * want.abs().max(1.0), "{case}: {name} is {got}");
        }
    }
}
