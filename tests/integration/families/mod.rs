//! Every model family as actor, critic, reward model and teacher, through the real binary.

mod invariants;
mod speculation;
mod third_party;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};

use crate::common::{LAUNCHERS, Sandbox, column, distance, number, read_json};
use crate::tiny::FAMILIES;
use crate::{OFFLINE, ONLINE, PAIRS, without_timing};

#[test]
fn each_family_serves_in_every_role_and_resumes_exactly() {
    let sandbox = Sandbox::new();
    for (family, extra) in FAMILIES[2..].iter().zip(["", "model.lora_rank=2", "precision=bfloat16"].iter().cycle()) {
        let model = format!("model.path={} {extra}", sandbox.add_family(family));
        sandbox.run(&format!("reward {PAIRS} {model} trainer.steps=1 --out {family}-judge"));
        let ppo =
            format!("{ONLINE} {model} --plugin gae algorithm.kl_in_loss=true reward.model.path={family}-judge/model");
        let whole = sandbox.train(&format!("{family}-whole"), &ppo);
        for name in ["actor/grad_norm", "critic/grad_norm"] {
            assert!(column(&whole, name).iter().all(|&norm| norm > 0.0), "{family}: {name}");
        }
        assert_eq!(number(&whole[0], "actor/ppo_kl"), 0.0, "{family}");
        sandbox.train(family, &format!("{ppo} trainer.steps=1"));
        assert_eq!(without_timing(&sandbox.train(family, &ppo)), without_timing(&whole), "{family}");
        for part in ["model", "critic"] {
            assert!(
                sandbox.has_same_weights(&format!("{family}/{part}"), &format!("{family}-whole/{part}")),
                "{family}"
            );
        }
        let distillation =
            "data.train_files=builtin:arithmetic/train data.batch_size=2 data.max_response_length=4 trainer.steps=1";
        sandbox.run(&format!(
            "distill model.path=models/llama teacher.path={family}/model {distillation} --out {family}-student"
        ));
        assert!(number(&sandbox.metrics(&format!("{family}-student"))[0], "actor/grad_norm") > 0.0);
        assert!(sandbox.run(&format!("plan {ppo}")).stdout.contains("GB"));
    }
}

#[test]
fn vision_and_mtp_weights_are_exported_unchanged() {
    let sandbox = Sandbox::new();
    let folder = sandbox.add_family("qwen3_5");
    sandbox.write(&format!("{folder}/preprocessor_config.json"), "{}");
    let is_carried = |name: &str| name.starts_with("mtp.") || name.contains("visual");
    sandbox.edit_weights(&folder, |weights| {
        for (_, item) in weights.iter_mut().filter(|(name, _)| name.contains("visual")) {
            *item = item.to_dtype(DType::F16).unwrap();
        }
    });
    sandbox.train(
        "run",
        &format!("{OFFLINE} model.path={folder} --plugin grpo model.lora_rank=2 model.export_dtype=bfloat16"),
    );
    let before = sandbox.weights(&folder);
    let after = sandbox.weights("run/model");
    assert_eq!(before.len(), after.len());
    assert_eq!(sandbox.read("run/model/preprocessor_config.json"), "{}");
    for (name, tensor) in before {
        assert_eq!(after[&name].dtype(), if is_carried(&name) { tensor.dtype() } else { DType::BF16 }, "{name}");
        assert!(!is_carried(&name) || distance(&after[&name], &tensor) == 0.0, "{name}");
    }
}

#[test]
fn a_config_with_pythons_infinity_trains_and_exports_a_finite_limit() {
    let sandbox = Sandbox::new();
    let folder = sandbox.add_family("nemotron_h");
    let job = format!("{OFFLINE} model.path={folder} --plugin grpo");
    sandbox.train("plain", &job);
    let config = sandbox.read(&format!("{folder}/config.json"));
    sandbox.write(&format!("{folder}/config.json"), config.replacen('{', r#"{"time_step_limit": [0.0, Infinity],"#, 1));
    sandbox.train("infinite", &job);
    assert!(sandbox.has_same_weights("infinite/model", "plain/model"));
    assert!(read_json(&sandbox.path("infinite/model/config.json"))["time_step_limit"][1].as_f64().unwrap() > 1e38);
}

#[test]
fn hash_constants_that_contradict_the_config_are_rejected() {
    let sandbox = Sandbox::new();
    let folder = sandbox.add_family("qwen4_moe");
    let name = "model.language_model.layers.0.ple.ple_embedding.ngram_heads_vocab_sizes";
    let job = format!("train {OFFLINE} model.path={folder} --plugin grpo");
    let store = |sizes: [i64; 4]| {
        sandbox.edit_weights(&folder, |weights| {
            drop(weights.insert(name.into(), Tensor::new(&sizes, &Device::Cpu).unwrap()))
        });
    };
    store([31, 37, 41, 43]);
    sandbox.run(&format!("{job} --out right"));
    assert_eq!(sandbox.weights("right/model")[name].to_vec1::<i64>().unwrap(), [31, 37, 41, 43]);
    store([31, 37, 43, 41]);
    sandbox.run_expecting_error(&format!("{job} --out wrong"), &["ngram_heads_vocab_sizes", "config.json"]);
}

#[test]
fn the_load_balancing_loss_evens_the_load_and_does_not_depend_on_micro_batches() {
    let sandbox = Sandbox::new();
    let job = format!(
        "{OFFLINE} model.path={} --plugin grpo data.batch_size=48 actor.lr=3e-3",
        sandbox.add_family("qwen3_moe")
    );
    let plain = sandbox.train("plain", &format!("{job} trainer.steps=6"));
    let balanced = sandbox.train("balanced", &format!("{job} trainer.steps=6 actor.router_loss_coef=10"));
    let imbalance = |steps: &[Value]| number(&steps[5], "actor/expert_imbalance") - 1.0;
    assert!(imbalance(&balanced) < imbalance(&plain) / 2.0, "{} and {}", imbalance(&balanced), imbalance(&plain));
    assert!(plain[0].get("actor/router_loss").is_none());
    assert_eq!(number(&plain[0], "actor/unused_experts"), 0.0);

    let split = "actor.micro_batch_size=5 actor.recompute=true model.share_prefixes=false";
    let split = sandbox.train("split", &format!("{job} trainer.steps=1 actor.router_loss_coef=10 {split}"));
    for name in ["actor/router_loss", "actor/grad_norm", "actor/expert_imbalance"] {
        assert!((number(&split[0], name) / number(&balanced[0], name) - 1.0).abs() < 1e-5, "{name}");
    }
    let dense = sandbox.run(&format!("train --dry-run {OFFLINE} actor.router_loss_coef=1"));
    assert!(format!("{}{}", dense.stdout, dense.stderr).contains("the model has no experts"));
}

#[test]
fn unsupported_config_fields_are_rejected_by_name() {
    let sandbox = Sandbox::new();
    for (family, field, value) in [
        ("gemma3", "attn_logit_softcapping", json!(30.0)),
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma3", "sliding_window", json!(null)),
        ("mixtral", "router_jitter_noise", json!(0.1)),
        ("mixtral", "num_experts_per_tok", json!(5)),
        ("mixtral", "layer_types", json!(["sliding_attention", "full_attention"])),
        ("qwen3_moe", "num_local_experts", json!(7)),
        ("gpt_oss", "swiglu_limit", json!(5.0)),
        ("gpt_oss", "experts_per_token", json!(1)),
        ("gpt_oss", "quantization_config", json!({"quant_method": "awq"})),
        ("deepseek_v3", "scoring_func", json!("softmax")),
        ("deepseek_v3", "n_group", json!(5)),
        ("deepseek_v3", "quantization_config", json!({"quant_method": "awq"})),
        ("qwen3_5", "attn_output_gate", json!(false)),
        ("qwen3_5", "linear_conv_kernel_dim", json!(1)),
        ("qwen3_5", "layer_types", json!(["full_attention"])),
        ("qwen3_5_moe", "mlp_only_layers", json!([0])),
        ("lfm2", "block_use_swiglu", json!(false)),
        ("smollm3", "no_rope_layers", json!([1])),
        ("gemma4", "use_bidirectional_attention", json!("all")),
        ("gemma4", "num_kv_shared_layers", json!(3)),
        ("gemma4", "vocab_size_per_layer_input", json!(100)),
        ("gemma4", "per_layer_config", json!({"1": {"sliding_window": 4}})),
        ("qwen4", "indexer_kv_heads", json!(2)),
        ("qwen4", "indexer_budget", json!(18)),
        ("qwen4", "output_gate_type", json!("tanh")),
        ("qwen4_moe", "ple_layer_ids", json!([3])),
        ("qwen4_moe", "ngram_size", json!(9)),
        ("nemotron_h", "n_groups", json!(3)),
        ("nemotron_h", "time_step_limit", json!([2.0, 1.0])),
        ("mistral", "partial_rotary_factor", json!(0.5)),
    ] {
        let folder = sandbox.add_family(family);
        sandbox.edit_json(&format!("{folder}/config.json"), |config| match config.get_mut("text_config") {
            Some(text) => text[field] = value,
            None => config[field] = value,
        });
        sandbox.run_expecting_error(&format!("train --dry-run {OFFLINE} model.path={folder}"), &["config.json", field]);
    }

    let [recurrent, mixture] =
        ["lfm2", "mixtral"].map(|family| format!("{ONLINE} model.path={}", sandbox.add_family(family)));
    sandbox.run_expecting_error(
        &format!("plan {recurrent} --ranks 2 --plugin ulysses"),
        &["ulysses", "lfm2", "recurrent"],
    );
    let balanced = format!("plan {mixture} --ranks 2 --plugin ulysses actor.router_loss_coef=0.1");
    sandbox.run_expecting_error(&balanced, &["ulysses", "actor.router_loss_coef"]);
    sandbox.run_expecting_error(
        &format!("train {mixture} model.lora_rank=2 model.lora_targets=[w1] model.lora_experts=false"),
        &["`w1`", "not in this model"],
    );
    sandbox.edit_weights("families/mixtral", |weights| {
        drop(weights.remove("model.layers.1.block_sparse_moe.experts.2.w3.weight"))
    });
    sandbox.run_expecting_error(&format!("train {mixture}"), &["experts.2.w3.weight", "missing"]);
}

#[test]
#[ignore = "needs MPICH"]
fn a_sharded_run_samples_as_one_rank_does_and_resumes_on_one() {
    let sandbox = Sandbox::new().with_launcher(LAUNCHERS[0]);
    for family in ["gpt_oss", "deepseek_v3", "qwen3_5_moe", "qwen4_moe", "gemma4_moe", "nemotron_h"] {
        let folder = sandbox.add_family(family);
        let job = format!("{ONLINE} model.path={folder} --plugin grpo actor.router_loss_coef=0.1");
        let alone = sandbox.train(&format!("{family}-alone"), &job);
        sandbox.train(family, &format!("{job} trainer.steps=1 --ranks 3 --plugin fsdp"));
        let resumed = sandbox.train(family, &job);
        for name in ["critic/score/mean", "actor/expert_imbalance"] {
            assert_eq!(column(&resumed, name), column(&alone, name), "{family}");
        }
        sandbox.assert_same_update(
            &format!("{family}/model"),
            &sandbox.weights(&format!("{family}-alone/model")),
            &folder,
        );
    }
}
