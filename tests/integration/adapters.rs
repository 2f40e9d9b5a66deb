//! A LoRA adapter keeps its tokenizer, and is accepted wherever a model is.

use serde_json::{Value, json};

use crate::agents::serving::RlhfServer;
use crate::common::{Sandbox, column, distance, read_json, repository, succeed, torch_python};
use crate::tiny::FAMILIES;
use crate::{ONLINE, PAIRS};

const SFT: &str = "sft model.path=models/llama data.train_files=rows.jsonl model.lora_rank=2 actor.lr=1e-2";

fn with_one_chat() -> Sandbox {
    let sandbox = Sandbox::new();
    let messages = json!([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]);
    sandbox.write_rows("rows.jsonl", [json!({"messages": messages})]);
    sandbox
}

#[test]
fn an_adapter_uses_its_own_chat_template_even_beside_the_base_models_config() {
    let sandbox = with_one_chat();
    sandbox.write(
        "own.jinja",
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}",
    );
    sandbox.run(&format!("{SFT} data.chat_template=own.jinja --out run"));
    sandbox.write("run/adapter/config.json", sandbox.read("models/llama/config.json"));
    let shown = sandbox.run("data show rows.jsonl --model run/adapter").stdout;
    assert!(shown.contains("[user]Q[assistant]⟦A⟧"), "{shown}");
}

#[test]
fn a_reward_model_starts_from_an_adapter_and_its_own_adapter_scores_as_the_merged_model_does() {
    let sandbox = with_one_chat();
    sandbox.run(&format!("{SFT} --out sft"));
    sandbox.run(&format!("reward {PAIRS} model.path=sft/adapter --out reward"));
    let [merged, adapted] = ["model", "adapter"].map(|folder| {
        let steps = sandbox.train(folder, &format!("{ONLINE} trainer.steps=1 reward.model.path=reward/{folder}"));
        column(&steps, "reward/model")[0]
    });
    assert!(merged.abs() > 1e-3, "{merged} and {adapted}");
    assert!((merged - adapted).abs() < 1e-5, "{merged} and {adapted}");
    sandbox.run_expecting_error(&format!("train {ONLINE} model.path=reward/adapter"), &["is a classifier's"]);
    sandbox.run_expecting_error(&format!("train {ONLINE} reward.model.path=sft/adapter"), &["no `score` head"]);
}

#[test]
#[ignore = "needs Python with peft"]
fn slow_each_familys_adapter_round_trips_through_pefts_auto_class() {
    let sandbox = with_one_chat();
    let tokens = Vec::from_iter((0..30).map(|index| 5 + index * index % 290));
    for family in FAMILIES {
        let folder = sandbox.add_family(family);
        sandbox.run(&format!("{SFT} model.path={folder} --out {family}"));
        let norm = if family == "lfm2" { "embedding_norm" } else { "norm" };
        let with_head = format!("model.lora_targets=[all-linear,lm_head] model.modules_to_save=[{norm}]");
        sandbox.run(&format!("{SFT} model.path={folder} {with_head} --out {family}-head"));
    }
    sandbox.write("input.json", json!({"tokens": tokens, "runs": FAMILIES}).to_string());
    let mut python = torch_python();
    succeed(python.current_dir(sandbox.path("")).arg(repository("tests/python/exchange_adapters.py")));
    let request = json!({"prompt": tokens, "echo": true, "logprobs": 0, "max_tokens": 0});
    let mut wrong = Vec::new();
    for (folder, want) in read_json(&sandbox.path("output.json")).as_object().unwrap() {
        let answer =
            RlhfServer::start(&sandbox, &format!("model.path={folder}")).post_json("/v1/completions", &request);
        let got = &answer["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap()[1..];
        let gap = |(got, want): (&Value, &Value)| (got.as_f64().unwrap() - want.as_f64().unwrap()).abs();
        let largest = got.iter().zip(want.as_array().unwrap()).map(gap).max_by(f64::total_cmp).unwrap();
        if largest >= 1e-4 || largest.is_nan() {
            wrong.push(format!("{folder} is off by {largest}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

/// Returns the names of the tensors that differ between two models.
fn changed_tensors(sandbox: &Sandbox, before: &str, after: &str) -> Vec<String> {
    let before = sandbox.weights(before);
    let is_changed = |(name, tensor): &(String, _)| before.get(name).is_none_or(|old| distance(old, tensor) > 0.0);
    let mut names = Vec::from_iter(sandbox.weights(after).into_iter().filter(is_changed).map(|(name, _)| name));
    names.sort();
    names
}

#[test]
fn all_linear_adapts_experts_and_routers_unless_that_is_turned_off() {
    let sandbox = with_one_chat();
    let folder = sandbox.add_family("qwen3_moe");
    for (run, settings, is_adapted) in [("default", "", true), ("off", "model.lora_experts=false", false)] {
        sandbox.run(&format!("{SFT} model.path={folder} {settings} --out {run}"));
        let changed = changed_tensors(&sandbox, &folder, &format!("{run}/model"));
        for part in ["gate_proj", "up_proj", "down_proj", "mlp.gate."] {
            assert_eq!(changed.iter().any(|name| name.contains(part)), is_adapted, "{run}: {part}");
        }
    }
}

#[test]
fn a_run_that_stored_no_setting_for_experts_resumes_without_adapting_them() {
    let sandbox = Sandbox::new();
    let job = format!("{ONLINE} model.path={} --plugin grpo model.lora_rank=2", sandbox.add_family("deepseek_v3"));
    sandbox.train("whole", &format!("{job} model.lora_experts=false"));
    for (run, resumed_with) in [("by-command", job.as_str()), ("by-config", "by-config/config.yaml trainer.steps=2")] {
        sandbox.train(run, &format!("{job} model.lora_experts=false trainer.steps=1"));
        let config = sandbox.read(&format!("{run}/config.yaml"));
        sandbox.write(&format!("{run}/config.yaml"), config.replace("  lora_experts: false\n", ""));
        sandbox.edit_json(&format!("{run}/run.json"), |manifest| {
            manifest["identity"]["settings"].as_object_mut().unwrap().shift_remove("model.lora_experts").unwrap();
        });
        sandbox.train(run, resumed_with);
        assert!(sandbox.has_same_weights(&format!("{run}/model"), "whole/model"), "{run}");
    }
}

#[test]
fn training_the_head_of_a_tied_model_unties_it_and_resumes_exactly() {
    let sandbox = Sandbox::new();
    let folder = sandbox.add_family("llama");
    for (run, settings) in [
        ("adapted", "model.lora_targets=[lm_head]"),
        ("saved", "model.lora_targets=[lm_head,v_proj] model.modules_to_save=[lm_head]"),
    ] {
        let job = format!("{ONLINE} model.path={folder} --plugin grpo model.lora_rank=2 {settings}");
        sandbox.train(&format!("{run}-whole"), &job);
        sandbox.train(run, &format!("{job} trainer.steps=1"));
        sandbox.train(run, &job);
        assert!(sandbox.has_same_weights(&format!("{run}/model"), &format!("{run}-whole/model")), "{run}");
        assert_eq!(read_json(&sandbox.path(&format!("{run}/model/config.json")))["tie_word_embeddings"], false);
        let weights = sandbox.weights(&format!("{run}/model"));
        let embedding = &weights["model.embed_tokens.weight"];
        assert_eq!(distance(embedding, &sandbox.weights(&folder)["model.embed_tokens.weight"]), 0.0, "{run}");
        assert!(distance(embedding, &weights["lm_head.weight"]) > 0.0, "{run}");
    }
}

#[test]
fn a_module_that_cannot_be_saved_is_named() {
    let sandbox = with_one_chat();
    let job = format!("{SFT} model.path={}", sandbox.add_family("mixtral"));
    sandbox.run_expecting_error(&format!("{job} model.modules_to_save=[head2]"), &["`head2`", "not in this model"]);
    sandbox.run_expecting_error(&format!("{job} model.modules_to_save=[experts]"), &["experts", "cannot be trained"]);
}

#[test]
fn a_special_token_beyond_the_embedding_and_the_ministral_model_type_do_not_change_training() {
    let sandbox = Sandbox::new();
    let folder = sandbox.add_family("mistral");
    let job = format!("{ONLINE} model.path={folder} --plugin grpo");
    sandbox.train("usual", &job);
    let rows = read_json(&sandbox.path(&format!("{folder}/config.json")))["vocab_size"].clone();
    sandbox.edit_json(&format!("{folder}/tokenizer.json"), |tokenizer| {
        let mut token = tokenizer["added_tokens"][0].clone();
        token["id"] = rows.clone();
        token["content"] = "<image_soft_token>".into();
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    });
    sandbox.edit_json(&format!("{folder}/config.json"), |config| {
        config["model_type"] = "ministral".into();
        config["architectures"] = json!(["MinistralForCausalLM"]);
    });
    sandbox.train("changed", &job);
    assert!(sandbox.has_same_weights("changed/model", "usual/model"));
}
