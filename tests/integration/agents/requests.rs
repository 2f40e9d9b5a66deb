//! The request parameters of `rlhf serve` beyond basic sampling, its limits, and which clients it answers.

use std::collections::BTreeSet;

use reqwest::blocking::Client;
use rlhf_model::{Head, Model, ModelOptions, PackedBatch, Sequence, Training};
use serde_json::{Value, json};

use super::serving::RlhfServer;
use crate::common::Sandbox;

const TEXT: &str = "/v1/completions";

/// Requests a seeded completion with these extra parameters, and returns each choice's token ids.
fn sample_tokens(server: &RlhfServer, extra: Value) -> Vec<Vec<u64>> {
    let mut body =
        json!({"prompt": [5, 6, 7], "max_tokens": 30, "ignore_eos": true, "return_token_ids": true, "seed": 1});
    body.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    let ids = |choice: &Value| serde_json::from_value(choice["token_ids"].clone()).unwrap();
    server.post_json(TEXT, &body)["choices"].as_array().unwrap().iter().map(ids).collect()
}

#[test]
fn echo_scores_the_prompt_as_the_trainer_does() {
    let sandbox = Sandbox::new();
    let server = RlhfServer::start(&sandbox, "model.path=models/llama");
    let greedy = &sample_tokens(&server, json!({"temperature": 0}))[0];
    let tokens = Vec::from_iter([5, 6, 7].iter().chain(greedy).map(|&id| id as u32).chain(10..90));
    let answer = server.post_json(TEXT, &json!({"prompt": tokens, "echo": true, "logprobs": 1, "max_tokens": 0}));
    let got = &answer["choices"][0]["logprobs"];
    assert_eq!(got["token_logprobs"].as_array().unwrap().len(), tokens.len());
    assert!(got["token_logprobs"][0].is_null());

    let model =
        Model::load(&sandbox.path("models/llama"), ModelOptions::new(Head::Language, Training::Frozen)).unwrap();
    let pack = PackedBatch::new(&[Sequence { prompt: &tokens[..1], response: &tokens[1..] }], true).unwrap();
    for (want, index) in model.token_stats(&pack, 1.0).unwrap().iter().zip(1..) {
        let log_prob = &got["token_logprobs"][index];
        assert!((log_prob.as_f64().unwrap() - f64::from(want.log_prob)).abs() < 1e-4, "token {index}");
        // lm-eval tests in this way whether a continuation is the greedy one.
        let is_likeliest = got["top_logprobs"][index].as_object().unwrap().values().next() == Some(log_prob);
        assert!(is_likeliest || !(3..33).contains(&index), "token {index}");
    }
}

#[test]
fn penalties_and_biases_change_what_is_sampled() {
    let sandbox = Sandbox::new();
    let server = RlhfServer::start(&sandbox, "model.path=models/llama");
    let greedy = sample_tokens(&server, json!({"temperature": 0}));
    assert_eq!(sample_tokens(&server, json!({"min_p": 1})), greedy);
    assert_eq!(sample_tokens(&server, json!({"logit_bias": {"9": 100}})), [[9; 30]]);
    assert_eq!(sample_tokens(&server, json!({"logit_bias": {"9": 0}})), sample_tokens(&server, json!({})));
    let distinct = |tokens: &[u64]| BTreeSet::from_iter(tokens).len();
    // Two tokens are far more likely than the rest. Each use lowers a logit by 2, so they alternate once they are
    // level.
    let bias = json!({"9": 100, "10": 100});
    let taking_turns =
        &sample_tokens(&server, json!({"temperature": 0, "logit_bias": bias, "frequency_penalty": 2}))[0];
    assert!((12..=18).contains(&taking_turns.iter().filter(|&&token| token == 9).count()), "{taking_turns:?}");
    assert_eq!(distinct(&sample_tokens(&server, json!({"temperature": 0, "repetition_penalty": 100}))[0]), 30);
}

#[test]
fn the_prompts_of_one_request_get_their_own_random_numbers() {
    let sandbox = Sandbox::new();
    let responses =
        sample_tokens(&RlhfServer::start(&sandbox, "model.path=models/llama"), json!({"prompt": [[5], [5]]}));
    assert_ne!(responses[0], responses[1]);
}

#[test]
fn oversized_requests_are_rejected_before_memory_is_allocated() {
    let sandbox = Sandbox::new();
    let server = RlhfServer::start(&sandbox, "model.path=models/llama");
    assert_eq!(server.post(TEXT, &json!({"prompt": "A", "metadata": vec![json!({"a": 0}); 100_000]})).status(), 413);
    assert_eq!(server.post(TEXT, &json!({"prompt": "A", "n": 128, "max_tokens": 400, "logprobs": 20})).status(), 400);
}

#[test]
fn without_an_api_key_requests_from_web_pages_are_rejected() {
    let sandbox = Sandbox::new();
    let server = RlhfServer::start(&sandbox, "model.path=models/llama");
    let client = Client::builder().no_proxy().build().unwrap();
    for (header, value, status) in [
        ("origin", "https://page.example", 403),
        ("origin", "null", 403),
        ("host", "page.example:8000", 403),
        ("origin", &server.url, 200),
        ("host", "localhost:8000", 200),
    ] {
        let response = client.get(format!("{}/v1/models", server.url)).header(header, value).send().unwrap();
        assert_eq!(response.status(), status, "{header}: {value}");
    }
}
