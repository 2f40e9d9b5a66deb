//! Every field of `config.json` that changes the results is either applied or rejected.

use std::sync::Arc;

use rlhf_model::{BatchLimits, ClassifierConfig, ClassifierInput, Cpu};
use serde_json::json;

use crate::OFFLINE;
use crate::common::{Sandbox, number, read_json, repository, succeed, torch_python};

#[test]
fn equivalent_configs_train_to_the_same_weights() {
    let sandbox = Sandbox::new();
    let train = format!("{OFFLINE} trainer.steps=1 --plugin grpo");
    let llama3 = read_json(&sandbox.path("models/llama3/config.json"))["rope_scaling"].clone();
    let window = json!({"use_sliding_window": true, "sliding_window": 4, "max_window_layers": 2, "is_causal": true});
    for (model, changes) in [
        ("qwen2", window),
        ("qwen3", json!({"use_sliding_window": true, "sliding_window": 1 << 20, "max_window_layers": 0})),
        ("llama3", json!({"rope_scaling": {}, "rope_parameters": llama3})),
        ("gpt2", json!({"n_head": 1, "num_attention_heads": 4, "head_dim": 2})),
    ] {
        sandbox.copy_model(model, "changed");
        sandbox.edit_json("changed/config.json", |config| {
            config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone())
        });
        sandbox.train(model, &format!("{train} model.path=models/{model}"));
        sandbox.train(&format!("{model}-changed"), &format!("{train} model.path=changed"));
        assert!(sandbox.has_same_weights(&format!("{model}/model"), &format!("{model}-changed/model")), "{model}");
    }
}

#[test]
#[ignore = "needs Python with transformers"]
fn slow_every_family_computes_what_transformers_does_or_names_the_unsupported_field() {
    let sandbox = Sandbox::new();
    let mut python = torch_python();
    python.current_dir(sandbox.path("")).args(["tests/python/vary_configs.py", "tests/data"].map(repository));
    println!("{}", succeed(&mut python).stderr);
    let expected = read_json(&sandbox.path("logits.json"));
    let mut applied = 0;
    let mut wrong = Vec::new();
    let ids: Vec<u32> = serde_json::from_value(expected["ids"].clone()).unwrap();
    let input = [ClassifierInput { segments: vec![0; ids.len()], ids }];
    let limits = BatchLimits { tokens: 64, sequences: 1, share_prefixes: false };
    for (name, case) in expected["models"].as_object().unwrap() {
        let folder = sandbox.path(name);
        let changes = case["changes"].as_object().unwrap();
        match ClassifierConfig::read(&folder, None) {
            Ok(config) => {
                let logits = config
                    .load(&folder, Arc::new(Cpu), Default::default())
                    .and_then(|model| model.logits(&input, limits));
                let want: Vec<f32> = serde_json::from_value(case["logits"].clone()).unwrap();
                let agrees =
                    |got: &Vec<Vec<f32>>| got[0].iter().zip(&want).all(|(got, want)| (got - want).abs() < 1e-4);
                if !logits.as_ref().is_ok_and(agrees) {
                    wrong.push(format!("{name} {case}: {logits:?}"));
                }
                applied += 1;
            }
            Err(error) => assert!(changes.keys().any(|key| format!("{error:#}").contains(key)), "{name}: {error:#}"),
        }
    }
    println!("{applied} of {} are applied", expected["models"].as_object().unwrap().len());
    assert!(applied > 60, "{}", wrong.join("\n"));
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn each_label_of_a_multi_label_reward_model_has_its_own_probability() {
    let sandbox = Sandbox::new();
    for file in ["config.json", "model.safetensors", "vocab.txt"] {
        sandbox
            .write(&format!("judge/{file}"), std::fs::read(sandbox.path("classifiers/distilbert").join(file)).unwrap());
    }
    sandbox.edit_json("judge/config.json", |config| config["problem_type"] = "multi_label_classification".into());
    sandbox.write_rows("rows.jsonl", [json!({"prompt": "Say it.", "response": "Good."})]);
    let settings = format!("{OFFLINE} data.train_files=rows.jsonl data.batch_size=1 reward.model.path=judge");
    let score = |run: &str| {
        number(&sandbox.train(run, &format!("{settings} reward.model.probability={run}"))[0], "critic/score/mean")
    };
    let probability = score("true");
    let logit = score("false");
    assert!((probability - 1.0 / (1.0 + (-logit).exp())).abs() < 1e-6);
}
