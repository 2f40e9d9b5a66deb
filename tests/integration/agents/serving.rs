//! Tests of `rlhf serve` and `rlhf chat`, over the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};

use reqwest::blocking::{Client, Response};
use rlhf_model::{Head, Model, ModelOptions, PackedBatch, Sequence, Training};
use serde_json::{Value, json};

use super::{schema, tokenizer, with_tool_calling_model};
use crate::common::{Sandbox, number};

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";

/// A running `rlhf serve`, which is killed when this is dropped.
pub struct RlhfServer {
    child: Child,
    /// The server's address, without `/v1`.
    pub url: String,
    client: Client,
}

impl RlhfServer {
    pub fn start(sandbox: &Sandbox, arguments: &str) -> Self {
        let mut command = sandbox.command(&format!("serve --port 0 {arguments}"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let url = line.trim().trim_start_matches("Serving at ").trim_end_matches("/v1").into();
        Self { child, url, client: Client::builder().no_proxy().timeout(None).build().unwrap() }
    }

    pub fn post(&self, route: &str, body: &Value) -> Response {
        self.client.post(format!("{}{route}", self.url)).json(body).send().unwrap()
    }

    /// Posts a request, asserts that the answer is not an error, and returns it.
    #[track_caller]
    pub fn post_json(&self, route: &str, body: &Value) -> Value {
        let answer: Value = self.post(route, body).json().unwrap();
        assert!(answer["error"].is_null(), "{answer}");
        answer
    }

    /// Posts a request with streaming on, and returns the server-sent events.
    fn post_streaming(&self, route: &str, body: &Value) -> Vec<Value> {
        let streaming = with_fields(body, json!({"stream": true, "stream_options": {"include_usage": true}}));
        let text = self.post(route, &streaming).text().unwrap();
        let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }
}

impl Drop for RlhfServer {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

/// Returns a copy of a request body, with the fields of `extra` added or replaced.
pub fn with_fields(body: &Value, extra: Value) -> Value {
    let mut body = body.clone();
    body.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    body
}

fn chat_request(text: &str) -> Value {
    json!({"model": "any", "messages": [{"role": "user", "content": text}], "seed": 1, "return_token_ids": true})
}

fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

#[test]
fn log_probabilities_equal_the_models_and_earlier_turns_come_from_the_prefix_cache() {
    let sandbox = Sandbox::new();
    let server = RlhfServer::start(&sandbox, "model.path=models/qwen3");
    let model =
        Model::load(&sandbox.path("models/qwen3"), ModelOptions::new(Head::Language, Training::Frozen)).unwrap();
    let mut prompt: Vec<u32> = (3..73).collect();
    for cached in [0, 70 + 39, 70 + 45 + 39] {
        let body = json!({"prompt": prompt, "max_tokens": 40, "ignore_eos": true, "temperature": 0.7, "logprobs": 3});
        let answer = server.post_json(TEXT, &with_fields(&body, json!({"return_token_ids": true})));
        let choice = &answer["choices"][0];
        let usage = &answer["usage"];
        assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], cached);
        assert_eq!(usage["total_tokens"], prompt.len() + 40);
        assert_eq!(choice["finish_reason"], "length");
        let response = ids(&choice["token_ids"]);
        let stats = model
            .token_stats(&PackedBatch::new(&[Sequence { prompt: &prompt, response: &response }], false).unwrap(), 0.7);
        let want: Vec<f32> = stats.unwrap().iter().map(|stats| stats.log_prob).collect();
        assert_eq!(choice["logprobs"]["token_logprobs"], json!(want));
        prompt.extend(response.into_iter().chain(5..10));
    }
    let greedy = with_fields(
        &chat_request("Hello"),
        json!({"temperature": 0, "max_tokens": 5, "logprobs": true, "top_logprobs": 4}),
    );
    for position in server.post_json(CHAT, &greedy)["choices"][0]["logprobs"]["content"].as_array().unwrap() {
        let top = position["top_logprobs"].as_array().unwrap();
        assert_eq!(top.len(), 4);
        assert!(top.is_sorted_by_key(|each| -number(each, "logprob")));
        assert_eq!(top[0]["token"], position["token"]);
        assert!((number(&top[0], "logprob") - number(position, "logprob")).abs() < 1e-5);
    }
}

#[test]
fn a_stream_adds_up_to_the_whole_answer() {
    let sandbox = with_tool_calling_model();
    let random = RlhfServer::start(&sandbox, "model.path=models/qwen2");
    let caller = RlhfServer::start(&sandbox, "model.path=caller");
    let text = json!({"prompt": ["One", "Two"], "seed": 3, "max_tokens": 60, "n": 2, "return_token_ids": true});
    for (server, route, body, finish_reason) in [
        (
            &random,
            CHAT,
            with_fields(&chat_request("Hello"), json!({"n": 3, "max_tokens": 30, "ignore_eos": true})),
            "length",
        ),
        (&random, TEXT, with_fields(&text, json!({"stop": ["e", "th t"], "max_tokens": 500})), "stop"),
        (
            &caller,
            CHAT,
            with_fields(&chat_request("Row 1"), json!({"tools": [schema()], "temperature": 0})),
            "tool_calls",
        ),
        (
            &caller,
            CHAT,
            with_fields(&chat_request("Row 1"), json!({"tools": [schema()], "temperature": 0, "stop": "\"add"})),
            "stop",
        ),
    ] {
        let whole = server.post_json(route, &body);
        let chunks = server.post_streaming(route, &body);
        assert_eq!(chunks.last().unwrap()["usage"]["total_tokens"], whole["usage"]["total_tokens"]);
        let content = |choice: &Value, field| {
            choice["text"].as_str().or(choice[field]["content"].as_str()).unwrap_or("").to_owned()
        };
        let choices = whole["choices"].as_array().unwrap();
        assert!(choices.len() == 1 || choices[0]["token_ids"] != choices[1]["token_ids"]);
        for choice in choices {
            let own: Vec<&Value> =
                chunks.iter().map(|item| &item["choices"][0]).filter(|item| item["index"] == choice["index"]).collect();
            assert_eq!(own.iter().map(|item| content(item, "delta")).collect::<String>(), content(choice, "message"));
            assert_eq!(
                own.iter().flat_map(|item| ids(&item["token_ids"])).collect::<Vec<_>>(),
                ids(&choice["token_ids"])
            );
            let last = own.last().unwrap();
            assert_eq!(last["finish_reason"], finish_reason);
            assert_eq!(choice["finish_reason"], finish_reason);
            let [streamed, call] = [&last["delta"], &choice["message"]].map(|item| &item["tool_calls"][0]["function"]);
            assert_eq!(streamed, call);
            assert!(finish_reason != "tool_calls" || call["arguments"].as_str().unwrap().starts_with("{\"a\":"));
            assert!(route == CHAT || !content(choice, "").contains('e'));
        }
    }
}

#[test]
fn concurrent_clients_get_the_same_answers_as_sequential_ones() {
    let sandbox = Sandbox::new();
    let server = RlhfServer::start(&sandbox, "model.path=models/llama rollout.cache_gb=0.0005");
    let answer = |index: usize| {
        let own = json!({
            "seed": index,
            "temperature": index % 3,
            "top_p": 0.5 + (index % 2) as f32 / 2.0,
            "max_tokens": 1 + index % 50,
        });
        server.post_json(CHAT, &with_fields(&chat_request(&"and so on ".repeat(index % 9)), own))["choices"].clone()
    };
    let together: Vec<Value> = std::thread::scope(|scope| {
        let clients: Vec<_> = (0..256).map(|index| scope.spawn(move || answer(index))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });
    for index in (0..256).step_by(5) {
        assert_eq!(answer(index), together[index], "client {index}");
    }
}

#[test]
fn a_full_queue_rejects_requests_until_clients_disconnect() {
    let sandbox = Sandbox::new();
    let server = RlhfServer::start(&sandbox, "model.path=models/qwen2 rollout.max_sequences=1");
    // These requests would take hours to finish.
    let endless = json!({"prompt": "One", "n": 128, "max_tokens": 2000, "ignore_eos": true, "stream": true});
    let waiting: Vec<Response> = (0..16).map(|_| server.post(TEXT, &endless)).collect();
    let short = json!({"prompt": "Two", "max_tokens": 2});
    assert!(waiting.iter().all(|response| response.status() == 200));
    assert_eq!(server.post(TEXT, &short).status(), 429);
    drop(waiting);
    let mut statuses = (0..600).map(|_| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        server.post(TEXT, &short).status()
    });
    assert_eq!(statuses.find(|status| *status != 429).unwrap(), 200);
}

#[test]
fn errors_have_openais_format() {
    let mut sandbox = Sandbox::new();
    sandbox.run_expecting_error("serve model.path=models/qwen2 --host 0.0.0.0", &["RLHF_API_KEY"]);
    let server = RlhfServer::start(&sandbox, "model.path=models/qwen2 model.max_length=100");
    let image = json!([{"role": "user", "content": [{"type": "image_url"}]}]);
    for (extra, param, fragment) in [
        (json!({"frequency_penalty": 2.5}), "frequency_penalty", "from -2 to 2"),
        (json!({"logit_bias": {"99999": 1}}), "logit_bias", "must be below"),
        (json!({"chat_template_kwargs": {"chat_template": "x"}}), "chat_template_kwargs", "not a variable"),
        (json!({"temprature": 1}), "temprature", "does not support"),
        (json!({"response_format": {"type": "xml"}}), "response_format", "must be text, json_object"),
        (json!({"tool_choice": "required"}), "tool_choice", "has no tools"),
        (json!({"tools": [schema()]}), "tools", "data.chat_template"),
        (json!({"temperature": -1}), "temperature", "from 0 to 2"),
        (json!({"n": 129}), "n", "to 128"),
        (json!({"max_tokens": "many"}), "max_tokens", "invalid type"),
        (json!({"stop": ""}), "stop", "1 to 1024 bytes"),
        (json!({"messages": []}), "messages", "empty"),
        (json!({"messages": image}), "messages", "text only"),
        (json!({"max_tokens": 100}), "", "the most is 100"),
        (chat_request(&"long ".repeat(1 << 20)), "", "the most is 100"),
    ] {
        let response = server.post(CHAT, &with_fields(&chat_request("Hello"), extra));
        let status = response.status();
        let error = response.json::<Value>().unwrap()["error"].take();
        assert_eq!(status, 400, "{error}");
        assert_eq!(error["type"], "invalid_request_error", "{error}");
        assert_eq!(error["param"].as_str().unwrap_or(""), param, "{error}");
        assert!(error["message"].as_str().unwrap().contains(fragment), "{error}");
    }
    for (route, body, status) in [
        (TEXT, json!({"prompt": [400]}), 400),
        (CHAT, json!([]), 400),
        ("/v1/embeddings", json!({}), 404),
        ("/models", json!({}), 405),
    ] {
        let response = server.post(route, &body);
        assert_eq!(response.status(), status, "{route}");
        assert!(response.json::<Value>().unwrap()["error"]["message"].is_string(), "{route}");
    }
    let neutral =
        json!({"presence_penalty": 0.0, "user": "a", "tools": [], "temperature": 1e-40, "top_p": 0, "max_tokens": 2});
    server.post_json("/chat/completions", &with_fields(&chat_request("Hello"), neutral));

    sandbox.env.push(("RLHF_API_KEY", "secret".into()));
    let locked = RlhfServer::start(&sandbox, "model.path=models/qwen2");
    let models = |key: &str| locked.client.get(format!("{}/v1/models", locked.url)).bearer_auth(key).send().unwrap();
    assert_eq!(locked.post(CHAT, &chat_request("Hello")).status(), 401);
    assert_eq!(models("guess").status(), 401);
    assert!(models("secret").json::<Value>().unwrap()["data"][0]["id"].as_str().unwrap().ends_with("qwen2"));
}

#[test]
fn chat_answers_as_the_server_does_from_a_runs_folder_or_its_adapter() {
    let sandbox = Sandbox::new();
    sandbox.train("run", &format!("{} model.lora_rank=2 actor.lr=0.1 --plugin grpo", crate::ONLINE));
    let greedy = with_fields(&chat_request("Hello"), json!({"temperature": 0, "max_tokens": 12}));
    let [base, merged, adapter] = ["model.path=models/llama", "run", "model.path=run/adapter"]
        .map(|model| ids(&RlhfServer::start(&sandbox, model).post_json(CHAT, &greedy)["choices"][0]["token_ids"]));
    assert_eq!(merged, adapter);
    assert!(merged != base);

    let chat = "chat run rollout.temperature=0 data.max_response_length=12";
    let stdout = sandbox.run(&format!("{chat} --prompt Hello")).stdout;
    let want = tokenizer(&sandbox, "run/model").decode(&merged).unwrap();
    assert_eq!(stdout, want.replace(|c: char| c.is_control() && !"\n\t".contains(c), "\u{fffd}") + "\n");
    let mut child =
        sandbox.command(chat).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"Hello\n\nHello\n").unwrap();
    let both = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    let second_answer = both.strip_prefix(&stdout).expect(&both);
    assert!(second_answer.len() > 1, "{both:?}");
    assert_ne!(second_answer, stdout);
}
