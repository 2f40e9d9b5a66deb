//! The decoder and the tokenizer, compared with transformers and with candle-transformers.

use std::path::Path;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{llama, qwen2, qwen3};
use rlhf_data::{Message, ModelFiles, OnDownload, Row, Tokenizer};
use rlhf_kernels::Reference;
use rlhf_model::{
    BatchLimits, Cpu, EngineConfig, EngineRequest, Gradients, Head, Kernels, Model, ModelOptions, PackedBatch,
    Sampling, Sequence, Training,
};
use serde_json::{Map, Value};

use crate::common::{Sandbox, distance, norm, read_json, tensors};
use crate::{Case, Tolerance, cases, doubles, floats, ids, reference};

pub const CLOSE: Tolerance = Tolerance { absolute: 1e-4, relative: 1e-4 };
const LANGUAGE_MODELS: [&str; 5] = ["llama", "llama3", "qwen2", "qwen3", "gpt2"];

/// Loads a tiny model in three ways: as it is, from transformers 5's config with activation checkpointing, and on the
/// reference kernels.
fn variants(name: &str, head: Head) -> Vec<Model> {
    let sandbox = Sandbox::with_reference(&reference(""));
    sandbox.copy_model(name, "v5");
    sandbox.write("v5/config.json", sandbox.read(&format!("models/{name}/config.v5.json")));
    let load = |folder: &str, kernels: Arc<dyn Kernels>, recompute| {
        Model::load(
            &sandbox.path(folder),
            ModelOptions { kernels, recompute, ..ModelOptions::new(head, Training::Full) },
        )
        .unwrap()
    };
    let v4 = format!("models/{name}");
    vec![
        load(&v4, Arc::new(Cpu), false),
        load("v5", Arc::new(Cpu), true),
        load(&v4, Arc::new(Reference::matching(&Cpu)), false),
    ]
}

/// Returns a model's `forward_backward` case, and its sequences.
fn forward_backward_case(name: &str) -> (Case, Vec<Vec<u32>>) {
    let case = cases(&format!("models/{name}/expected.json"), |params| params["loss"].is_string()).remove(0);
    let sequences = case.inputs["input_ids"].as_array().unwrap().iter().map(ids).collect();
    (case, sequences)
}

/// Packs sequences so that every token after the first is predicted.
pub fn pack_whole(sequences: &[Vec<u32>]) -> PackedBatch {
    let sequences: Vec<_> = sequences.iter().map(|ids| Sequence { prompt: &ids[..1], response: &ids[1..] }).collect();
    PackedBatch::new(&sequences, true).unwrap()
}

/// Packs sequences so that each has one output, after its last token.
fn pack_last(sequences: &[Vec<u32>]) -> PackedBatch {
    PackedBatch::new(&sequences.iter().map(|prompt| Sequence { prompt, response: &[0] }).collect::<Vec<_>>(), true)
        .unwrap()
}

fn check_gradients(name: &str, model: &Model, gradients: &Gradients) {
    let mut want = tensors(&reference(&format!("models/{name}/expected_grads.safetensors")));
    for (parameter, got) in gradients.of(model.parameters()) {
        // transformers' sequence classifier has no bias, and rlhf's is zero.
        if name == "llama_reward" && parameter.name == "score.bias" {
            continue;
        }
        let want = want.remove(&parameter.name).unwrap();
        assert!(
            distance(got, &want) <= 1e-4 * norm(&want),
            "{name}: {} is off by {}",
            parameter.name,
            distance(got, &want) / norm(&want)
        );
    }
    assert!(want.is_empty(), "{name} has no gradient for {:?}", want.keys());
}

#[test]
fn language_models_match_in_outputs_and_every_gradient() {
    for name in LANGUAGE_MODELS {
        let (Case { params, inputs, expected, .. }, sequences) = forward_backward_case(name);
        let pack = pack_whole(&sequences);
        for model in variants(name, Head::Language) {
            for (temperature, suffix) in [(1.0, ""), (floats(&params["temperature"])[0], "_at_temperature")] {
                let stats = model.token_stats(&pack, temperature).unwrap();
                CLOSE.check(name, stats.iter().map(|stats| stats.log_prob), &expected[format!("log_probs{suffix}")]);
                CLOSE.check(name, stats.iter().map(|stats| stats.entropy), &expected[format!("entropy{suffix}")]);
            }
            CLOSE.check(
                name,
                model.outputs(&pack_last(&sequences)).unwrap().to_vec2::<f32>().unwrap().concat(),
                &expected["last_logits"],
            );

            let weights = floats(&inputs["weights"]);
            let gradients = Gradients::zeros(model.parameters()).unwrap();
            let share = -1.0 / weights.len() as f32;
            let d_log_probs: Vec<f32> = weights.iter().map(|weight| weight * share).collect();
            let d_entropy = vec![floats(&params["entropy_coeff"])[0] * share; weights.len()];
            model.policy_pass(&pack, 1.0).unwrap().backward(&d_log_probs, &d_entropy, &gradients).unwrap();
            check_gradients(name, &model, &gradients);
        }
    }
}

#[test]
fn the_critic_matches_in_values_and_every_gradient() {
    let (case, sequences) = forward_backward_case("llama_critic");
    // The reference has a value at the last token too, so one more token must follow it.
    let pack = pack_whole(&sequences.iter().map(|ids| [ids, &[0][..]].concat()).collect::<Vec<_>>());
    for model in variants("llama_critic", Head::Value) {
        CLOSE.check(&case.name, model.values(&pack).unwrap(), &case.expected["values"]);
        let pass = model.value_pass(&pack).unwrap();
        let gradients = Gradients::zeros(model.parameters()).unwrap();
        let errors = pass.values.iter().zip(floats(&case.inputs["targets"])).map(|(value, target)| value - target);
        let d_values: Vec<f32> = errors.map(|error| error / pass.values.len() as f32).collect();
        pass.backward(&d_values, &gradients).unwrap();
        check_gradients("llama_critic", &model, &gradients);
    }
}

#[test]
fn the_reward_model_matches_in_scores_and_every_gradient() {
    let (case, sequences) = forward_backward_case("llama_reward");
    let pack = pack_last(&sequences);
    for model in variants("llama_reward", Head::Value) {
        let pass = model.value_pass(&pack).unwrap();
        let gradients = Gradients::zeros(model.parameters()).unwrap();
        CLOSE.check(&case.name, pass.values.clone(), &case.expected["scores"]);
        let d_scores: Vec<f32> =
            floats(&case.inputs["weights"]).iter().map(|weight| weight / sequences.len() as f32).collect();
        pass.backward(&d_scores, &gradients).unwrap();
        check_gradients("llama_reward", &model, &gradients);
    }
}

/// The greedy continuations of some prompts, concatenated.
pub struct GreedyOutput {
    pub tokens: Vec<u32>,
    pub log_probs: Vec<f32>,
    pub entropies: Vec<f32>,
}

pub fn greedy(model: &Model, prompts: &[Vec<u32>], case: &Case, end_tokens: Vec<u32>) -> GreedyOutput {
    let config = EngineConfig {
        sampling: Sampling::GREEDY,
        max_new_tokens: doubles(&case.params["max_new_tokens"])[0] as usize,
        end_tokens,
        graphs: false,
        speculate: false,
        limits: BatchLimits { tokens: 1024, sequences: 8, share_prefixes: true },
        cache_bytes: 1 << 30,
    };
    let requests: Vec<EngineRequest> =
        prompts.iter().map(|prompt| EngineRequest { prompt, streams: vec![[0; 4]] }).collect();
    let completions = model.sample(&requests, &config, &|_| Ok(())).unwrap();
    let sampled: Vec<_> = completions.into_iter().flat_map(|completion| completion.tokens).collect();
    GreedyOutput {
        tokens: sampled.iter().map(|token| token.token).collect(),
        log_probs: sampled.iter().map(|token| token.stats.log_prob).collect(),
        entropies: sampled.iter().map(|token| token.stats.entropy).collect(),
    }
}

#[test]
fn greedy_continuations_match() {
    for name in LANGUAGE_MODELS {
        let case =
            cases(&format!("models/{name}/expected.json"), |params| params["max_new_tokens"].is_number()).remove(0);
        let prompts: Vec<Vec<u32>> = case.inputs["prompt_ids"].as_array().unwrap().iter().map(ids).collect();
        for model in variants(name, Head::Language) {
            let got = greedy(&model, &prompts, &case, ids(&case.params["eos_token_id"]));
            assert_eq!(got.tokens, ids(&case.expected["response_ids"]), "{name}");
            CLOSE.check(name, got.log_probs, &case.expected["log_probs"]);
        }
    }
}

fn messages(case: &Case) -> Vec<Message> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let message =
        |message: &Value| Message { role: text(&message["role"]), ..Message::user(text(&message["content"])) };
    case.inputs["messages"].as_array().unwrap().iter().map(message).collect()
}

#[test]
fn the_tokenizer_and_template_match() {
    let tokenizer = Tokenizer::load(&reference("models/llama"), &Map::new()).unwrap();
    for case in cases("models/tokenizer_cases.json", |_| true) {
        let text = tokenizer.render(&messages(&case), case.params["add_generation_prompt"] == true).unwrap();
        assert_eq!(text, case.expected["text"], "{}", case.name);
        assert_eq!(tokenizer.encode(&text).unwrap(), ids(&case.expected["ids"]), "{}", case.name);
        assert_eq!(tokenizer.decode(&ids(&case.expected["ids"])).unwrap(), case.expected["decoded_without_special"]);
    }
}

/// Returns the logits after the last token, as candle-transformers computes them.
fn candle_logits(name: &str, folder: &Path, tokens: &[u32]) -> candle_core::Result<Tensor> {
    let weights = VarBuilder::from_tensors(tensors(&folder.join("model.safetensors")), DType::F32, &Device::Cpu);
    let mut config = read_json(&folder.join("config.json"));
    let input = Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)?;
    // candle-transformers requires these fields even when no sliding window is used.
    config["sliding_window"] = 4096.into();
    config["max_window_layers"] = 2.into();
    let logits = match name {
        "qwen2" => qwen2::ModelForCausalLM::new(&serde_json::from_value(config).unwrap(), weights)?.forward(&input, 0),
        "qwen3" => qwen3::ModelForCausalLM::new(&serde_json::from_value(config).unwrap(), weights)?.forward(&input, 0),
        _ => {
            let config = serde_json::from_value::<llama::LlamaConfig>(config).unwrap().into_config(false);
            let mut cache = llama::Cache::new(false, DType::F32, &config, &Device::Cpu)?;
            llama::Llama::load(weights, &config)?.forward(&input, 0, &mut cache)
        }
    };
    logits?.flatten_all()
}

/// GPT-2 is left out, since candle-transformers does not implement it.
#[test]
fn candle_transformers_agrees_on_logits() {
    for name in ["llama", "llama3", "qwen2", "qwen3"] {
        let folder = reference(&format!("models/{name}"));
        let (_, sequences) = forward_backward_case(name);
        let ours = variants(name, Head::Language)[0].outputs(&pack_last(&sequences)).unwrap();
        for (tokens, ours) in sequences.iter().zip(ours.to_vec2::<f32>().unwrap()) {
            CLOSE.check(name, ours, &candle_logits(name, &folder, tokens).unwrap().to_vec1::<f32>().unwrap().into());
        }
    }
}

#[test]
#[ignore = "downloads SmolLM2 from the hub"]
fn slow_serial_smollm2_matches() {
    let all = cases("models/smollm2.json", |_| true);
    let close = Tolerance { absolute: 1e-3, relative: 0.0 };
    let files = ModelFiles::locate(all[0].params["model"].as_str().unwrap()).unwrap();
    files.fetch_weights(&(Arc::new(|_, _| {}) as OnDownload)).unwrap();
    let tokenizer = Tokenizer::load(files.folder(), &Map::new()).unwrap();
    // A frozen model stays in bfloat16, and each GEMM widens its weights as it reads them.
    for training in [Training::Full, Training::Frozen] {
        let model = Model::load(files.folder(), ModelOptions::new(Head::Language, training)).unwrap();
        for case in &all {
            let row = Row { prompt: messages(case), ..Row::default() };
            let want = &case.expected;
            let prompt = [tokenizer.encode_prompt(&row, usize::MAX).unwrap().ids];
            assert_eq!(tokenizer.render(&messages(case), true).unwrap(), want["text"]);
            assert_eq!(prompt[0], ids(&want["prompt_ids"]));
            let stats = model.token_stats(&pack_whole(&prompt), 1.0).unwrap();
            close.check(&case.name, stats.iter().map(|stats| stats.log_prob), &want["prompt_log_probs"]);

            let got = greedy(&model, &prompt, case, tokenizer.end_tokens().into());
            assert_eq!(got.tokens, ids(&want["response_ids"]));
            assert_eq!(tokenizer.decode(&got.tokens).unwrap(), want["response_text"]);
            close.check(&case.name, got.log_probs, &want["response_log_probs"]);
            close.check(&case.name, got.entropies, &want["response_entropy"]);
        }
    }
}
