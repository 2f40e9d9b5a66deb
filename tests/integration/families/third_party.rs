//! Each model family against transformers and peft: rlhf loads what they save, and they load what rlhf exports.

use rlhf_model::{DType, Head, Model, ModelConfig, ModelOptions, PackedBatch, Sequence, Training};
use serde_json::{Value, json};

use crate::common::{Sandbox, distance, norm, read_json, repository, succeed, tensors, torch_python};
use crate::tiny::FAMILIES;
use crate::{OFFLINE, PAIRS};

/// Runs a script of `tests/python` that reads `input.json`, and returns the `output.json` that it writes.
fn run_script(sandbox: &Sandbox, script: &str, input: &Value) -> Value {
    sandbox.write("input.json", input.to_string());
    let mut command = torch_python();
    succeed(command.current_dir(sandbox.path("")).arg(repository("tests/python").join(script)));
    read_json(&sandbox.path("output.json"))
}

fn tokens() -> Vec<u32> {
    (0..50).map(|index| 5 + index * index % 290).collect()
}

fn pack(tokens: &[u32]) -> PackedBatch {
    PackedBatch::new(&[Sequence { prompt: &tokens[..1], response: &tokens[1..] }], true).unwrap()
}

fn log_probs(sandbox: &Sandbox, folder: &str) -> Vec<f32> {
    let model = Model::load(&sandbox.path(folder), ModelOptions::new(Head::Language, Training::Frozen)).unwrap();
    model.token_stats(&pack(&tokens()), 1.0).unwrap().iter().map(|stats| stats.log_prob).collect()
}

fn max_difference(got: &[f32], want: &Value) -> f32 {
    let want: Vec<f32> = serde_json::from_value(want.clone()).unwrap();
    assert_eq!(got.len(), want.len());
    got.iter().zip(want).map(|(got, want)| (got - want).abs()).max_by(f32::total_cmp).unwrap()
}

#[test]
#[ignore = "needs Python with transformers"]
fn slow_transformers_loads_each_export_and_adapter_and_agrees() {
    let sandbox = Sandbox::new();
    let mut runs = Vec::new();
    for family in FAMILIES {
        let folder = sandbox.add_family(family);
        for rank in [0, 2] {
            let run = format!("{family}-{rank}");
            sandbox.train(&run, &format!("{OFFLINE} model.path={folder} --plugin grpo model.lora_rank={rank}"));
            runs.push(run);
        }
        sandbox.run(&format!("reward {PAIRS} model.path={folder} --out {family}-0/judge"));
    }
    let found = run_script(&sandbox, "load_families.py", &json!({"tokens": tokens(), "runs": runs}));
    for run in &runs {
        let got = log_probs(&sandbox, &format!("{run}/model"));
        assert!(max_difference(&got, &found[run]["model"]) < 1e-4, "{run}");
        assert!(run.ends_with('0') || max_difference(&got, &found[run]["adapter"]) < 1e-4, "{run}");
        if let Some(score) = found[run].get("judge") {
            let judge = Model::load(
                &sandbox.path(&format!("{run}/judge/model")),
                ModelOptions::new(Head::Score, Training::Frozen),
            );
            let last = PackedBatch::new(&[Sequence { prompt: &tokens(), response: &[0] }], true).unwrap();
            assert!(max_difference(&judge.unwrap().values(&last).unwrap(), score) < 1e-4, "{run}");
        }
    }
    assert_eq!(found.as_object().unwrap().values().filter(|run| run.get("judge").is_some()).count(), 18);
}

/// The variants have other values in each family's config, or store its tensors in other ways.
#[test]
#[ignore = "needs Python with transformers"]
fn slow_each_variant_computes_what_transformers_does() {
    let sandbox = Sandbox::new();
    for family in FAMILIES {
        sandbox.add_family(family);
    }
    let found = run_script(&sandbox, "vary_families.py", &json!({"tokens": tokens()}));
    let variants = found["variants"].as_object().unwrap();
    let mut wrong = Vec::new();
    let mut exports = Vec::new();
    for (folder, case) in variants {
        let error = max_difference(&log_probs(&sandbox, folder), &case["log_probs"]);
        if error >= 1e-4 || error.is_nan() {
            wrong.push(format!("{folder} {}: {error}", case["changes"]));
        }
        if case["changes"].is_string() {
            let model = Model::load(&sandbox.path(folder), ModelOptions::new(Head::Language, Training::Full)).unwrap();
            sandbox.write(&format!("{folder}-run/model/config.json"), "");
            model.save(&sandbox.path(&format!("{folder}-run/model")), DType::F32).unwrap();
            exports.push(format!("{folder}-run"));
        }
    }
    assert!(variants.len() > 40, "{}", wrong.join("\n"));
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    let loaded = run_script(&sandbox, "load_families.py", &json!({"tokens": tokens(), "runs": exports}));
    for run in &exports {
        assert!(max_difference(&log_probs(&sandbox, &format!("{run}/model")), &loaded[run]["model"]) < 1e-4, "{run}");
    }
    assert_eq!(ModelConfig::read(&sandbox.path("families/phi3")).unwrap().context, 128);

    // For one sequence, the load-balancing loss is the mean over the layers of transformers' loss.
    let mut model =
        Model::load(&sandbox.path("families/mixtral"), ModelOptions::new(Head::Language, Training::Full)).unwrap();
    model.router_loss_weight = 1.0;
    let pass = |_, gradients: &_| model.policy_pass(&pack(&tokens()), 1.0)?.backward(&[0.0; 49], &[0.0; 49], gradients);
    let gradients = model.accumulate(1, pass).unwrap();
    let want = tensors(&sandbox.path("balance.safetensors"));
    assert!(max_difference(&[model.expert_load(&gradients).unwrap().unwrap().loss as f32], &found["balance"]) < 1e-5);
    let mut compared = 0;
    for (parameter, got) in gradients.of(model.parameters()) {
        if let Some(want) = want.get(&parameter.name.replace("block_sparse_moe", "mlp")) {
            assert!(distance(got, want) <= 1e-4 * norm(want), "{}", parameter.name);
            compared += 1;
        }
    }
    assert!(compared > 10);
}
