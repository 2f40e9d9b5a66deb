//! Tests of loading model folders, both as they are published and when they are damaged or unsupported.

mod configs;
mod export;
mod fp8;

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};
use serde_json::{Map, json};

use crate::OFFLINE;
use crate::common::Sandbox;

#[test]
fn shards_and_bare_tensor_names_load_like_one_file() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("gpt2", "model");
    let mut weights: Vec<_> =
        sandbox.weights("model").into_iter().map(|(name, tensor)| (name.replace("transformer.", ""), tensor)).collect();
    // Published GPT-2 files also hold the causal mask.
    weights.push(("h.0.attn.bias".into(), Tensor::ones((1, 1, 4, 4), DType::U8, &Device::Cpu).unwrap()));
    std::fs::remove_file(sandbox.path("model/model.safetensors")).unwrap();
    let mut index = Map::new();
    for (number, shard) in weights.chunks(10).enumerate() {
        let file = format!("model-{number}.safetensors");
        candle_core::safetensors::save(
            &shard.iter().cloned().collect::<HashMap<_, _>>(),
            sandbox.path("model").join(&file),
        )
        .unwrap();
        index.extend(shard.iter().map(|(name, _)| (name.clone(), json!(file))));
    }
    sandbox.write("model/model.safetensors.index.json", json!({"weight_map": index}).to_string());

    sandbox.train("sharded", &format!("{OFFLINE} model.path=model"));
    sandbox.train("single", &format!("{OFFLINE} model.path=models/gpt2"));
    assert!(sandbox.has_same_weights("sharded/model", "single/model"));
}

#[test]
fn unsupported_models_and_config_fields_are_rejected_by_name() {
    let sandbox = Sandbox::new();
    for (model, key, value, word) in [
        ("llama", "model_type", json!("mamba"), "mamba"),
        ("llama", "architectures", json!(["LlamaForQuestionAnswering"]), "LlamaForQuestionAnswering"),
        ("llama", "rope_scaling", json!({"type": "ntk", "factor": 4}), "ntk"),
        ("llama", "rope_parameters", json!({"rope_type": "dynamic"}), "dynamic"),
        ("llama", "partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("llama", "hidden_act", json!("xielu"), "xielu"),
        ("llama", "quantization_config", json!({"bits": 4}), "quantization_config"),
        ("llama", "num_attention_heads", json!(0), "num_attention_heads"),
        ("llama", "num_key_value_heads", json!(3), "num_key_value_heads"),
        ("llama", "intermediate_size", json!(95), "mlp.gate_proj.weight` has shape [96, 64]"),
        ("llama", "num_hidden_layers", json!(1), "layers.1."),
        ("llama", "tie_word_embeddings", json!(false), "`lm_head.weight` is missing"),
        ("llama3", "tie_word_embeddings", json!(true), "tie_word_embeddings"),
        ("llama", "is_causal", json!(false), "is_causal"),
        ("llama", "transformers_weights", json!("other.safetensors"), "transformers_weights"),
        ("llama", "rope_parameters", json!({"full_attention": {"rope_theta": 7}}), "full_attention"),
        ("llama3", "rope_parameters", json!({"rope_theta": 7}), "disagree"),
        ("qwen3", "layer_types", json!(["full_attention", "chunked_attention"]), "chunked_attention"),
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!(true), "scale_attn_by_inverse_layer_idx"),
    ] {
        sandbox.copy_model(model, "model");
        sandbox.edit_json("model/config.json", |config| config[key] = value);
        sandbox.run_expecting_error(&format!("train {OFFLINE} model.path=model"), &[word]);
    }
    sandbox.run_expecting_error(&format!("train {OFFLINE} model.path=models/llama_critic"), &["classifier"]);
    sandbox.run_expecting_error(
        &format!("train {OFFLINE} model.lora_rank=2 model.lora_targets=[query]"),
        &["`query`", "q_proj"],
    );
}

#[test]
fn damaged_weights_are_rejected_by_name() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    let train = format!("train {OFFLINE} model.path=model");
    let whole = std::fs::read(sandbox.path("model/model.safetensors")).unwrap();
    for (bytes, word) in
        [(&whole[..whole.len() - 1], "cut short"), (&whole[..3], "cut short"), (b"version https://git-lfs", "LFS")]
    {
        sandbox.write("model/model.safetensors", bytes);
        sandbox.run_expecting_error(&train, &["model.safetensors", word]);
    }
    std::fs::remove_file(sandbox.path("model/model.safetensors")).unwrap();
    sandbox.run_expecting_error(&train, &["pickle"]);
}

#[test]
fn a_tokenizer_larger_than_the_embedding_or_an_endless_template_is_rejected() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    sandbox.edit_json("model/tokenizer_config.json", |config| config["chat_template"] = endless.into());
    sandbox.run_expecting_error(&format!("train {OFFLINE} model.path=model"), &["template", "limit"]);
    sandbox.edit_json("model/config.json", |config| config["vocab_size"] = 300.into());
    sandbox
        .run_expecting_error(&format!("train {OFFLINE} model.path=model"), &["tokenizer", "300 rows of its embedding"]);
}

#[test]
fn a_critic_with_another_tokenizer_is_rejected() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama_critic", "critic");
    sandbox.edit_json("critic/tokenizer.json", |file| {
        let vocabulary = &mut file["model"]["vocab"];
        (vocabulary["a"], vocabulary["b"]) = (vocabulary["b"].clone(), vocabulary["a"].clone());
    });
    sandbox.run_expecting_error(&format!("train {OFFLINE} critic.path=critic"), &["other ids"]);
}
