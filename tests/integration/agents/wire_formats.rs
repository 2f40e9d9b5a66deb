//! `/v1/responses` and `/v1/messages`, which must give the model the same tokens as chat completions do.

use serde_json::{Value, json};

use super::serving::{RlhfServer, with_fields};
use super::{schema, with_tool_calling_model};
use crate::common::Sandbox;

const CHAT: &str = "/v1/chat/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

fn greedy_server(sandbox: &Sandbox) -> RlhfServer {
    RlhfServer::start(sandbox, "model.path=caller rollout.temperature=0")
}

fn responses_request() -> Value {
    let tool = with_fields(&schema()["function"], json!({"type": "function"}));
    json!({"model": "any", "input": "Row 1", "tools": [tool]})
}

fn messages_request() -> Value {
    let function = &schema()["function"];
    let tool = json!({"name": "add", "description": function["description"], "input_schema": function["parameters"]});
    json!({"model": "any", "max_tokens": 100, "messages": [{"role": "user", "content": "Row 1"}], "tools": [tool]})
}

/// Returns the replies to the first two requests of a chat in which the tool answers 2.
fn two_chat_turns(server: &RlhfServer) -> [Value; 2] {
    let mut messages = vec![json!({"role": "user", "content": "Row 1"})];
    [(); 2].map(|()| {
        let answer = server.post_json(CHAT, &json!({"messages": messages, "tools": [schema()]}));
        let message = &answer["choices"][0]["message"];
        messages.push(message.clone());
        messages.push(json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "2"}));
        answer
    })
}

fn first_call(chat_answer: &Value) -> &Value {
    &chat_answer["choices"][0]["message"]["tool_calls"][0]
}

/// Returns the events of a stream, and checks that each is named after its type.
fn named_events(server: &RlhfServer, route: &str, body: &Value) -> Vec<Value> {
    let text = server.post(route, &with_fields(body, json!({"stream": true}))).text().unwrap();
    let parse = |event: &str| {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let data: Value = serde_json::from_str(data).unwrap();
        assert_eq!(data["type"], name);
        data
    };
    text.split_terminator("\n\n").map(parse).collect()
}

#[test]
fn a_response_continues_alike_from_its_items_their_ids_or_its_own_id() {
    let sandbox = with_tool_calling_model();
    let server = greedy_server(&sandbox);
    let chat = two_chat_turns(&server);
    let first = server.post_json(RESPONSES, &responses_request());
    let call = &first["output"][0];
    assert_eq!(call["arguments"], first_call(&chat[0])["function"]["arguments"]);

    let question = json!({"role": "user", "content": [{"type": "input_text", "text": "Row 1"}]});
    let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "2"});
    for continuation in [
        json!({"input": [question, call, result]}),
        json!({"input": [question, {"type": "item_reference", "id": call["id"]}, result]}),
        json!({"input": [result], "previous_response_id": first["id"]}),
    ] {
        let second = server.post_json(RESPONSES, &with_fields(&responses_request(), continuation));
        // A call's id is a hash of all the tokens of the prompt and the reply.
        assert_eq!(second["output"][0]["call_id"], first_call(&chat[1])["id"]);
    }

    let unstored = server.post_json(RESPONSES, &with_fields(&responses_request(), json!({"store": false})));
    let refusal = server.post(RESPONSES, &json!({"input": "Hi", "previous_response_id": unstored["id"]}));
    assert_eq!(refusal.json::<Value>().unwrap()["error"]["code"], "previous_response_not_found");
}

#[test]
fn a_message_with_a_tools_result_continues_as_a_chat_does() {
    let sandbox = with_tool_calling_model();
    let server = greedy_server(&sandbox);
    let chat = two_chat_turns(&server);
    let first = server.post_json(MESSAGES, &messages_request());
    assert_eq!(first["stop_reason"], "tool_use");

    let result = json!({"type": "tool_result", "tool_use_id": first["content"][0]["id"], "content": "2"});
    let messages = json!([
        {"role": "user", "content": [{"type": "text", "text": "Row 1", "cache_control": {"type": "ephemeral"}}]},
        {"role": "assistant", "content": first["content"]},
        {"role": "user", "content": [result]},
    ]);
    let second = server.post_json("/v1/v1/messages", &with_fields(&messages_request(), json!({"messages": messages})));
    assert_eq!(second["content"][0]["id"], first_call(&chat[1])["id"]);
}

#[test]
fn the_deltas_of_a_stream_add_up_to_the_whole_reply() {
    let sandbox = Sandbox::new();
    let server = RlhfServer::start(&sandbox, "model.path=models/qwen2");
    for seed in 0..8 {
        let request = json!({"input": "Hi", "max_output_tokens": 40, "seed": seed});
        let text = &server.post_json(RESPONSES, &request)["output"][0]["content"][0]["text"];
        let events = named_events(&server, RESPONSES, &request);
        assert_eq!(events.iter().filter_map(|event| event["delta"].as_str()).collect::<String>(), *text);
        assert_eq!(events.last().unwrap()["response"]["output"][0]["content"][0]["text"], *text);
        assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));

        let request = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40, "seed": seed});
        let events = named_events(&server, MESSAGES, &request);
        assert_eq!(events.iter().filter_map(|event| event["delta"]["text"].as_str()).collect::<String>(), *text);
        assert_eq!(events.last().unwrap()["type"], "message_stop");
    }
}

#[test]
fn reasoning_is_an_item_of_its_own() {
    let sandbox = Sandbox::new();
    let template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n\
        {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}";
    sandbox.write("thinking.jinja", template);
    let server = RlhfServer::start(&sandbox, "model.path=models/qwen2 data.chat_template=thinking.jinja");
    let request = json!({"input": "Hi", "max_output_tokens": 20, "seed": 1});
    let reasoning = &server.post_json(RESPONSES, &request)["output"][0];
    assert_eq!(reasoning["type"], "reasoning");

    let request = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "seed": 1});
    let events = named_events(&server, MESSAGES, &request);
    let streamed: String = events.iter().filter_map(|event| event["delta"]["thinking"].as_str()).collect();
    assert_eq!(streamed, reasoning["content"][0]["text"]);
}

#[test]
fn hosted_tools_and_images_are_refused_by_name() {
    let sandbox = with_tool_calling_model();
    let server = greedy_server(&sandbox);
    let image = |part: &str| json!([{"role": "user", "content": [{"type": part}]}]);
    for (route, request, extra, name) in [
        (RESPONSES, responses_request(), json!({"tools": [{"type": "web_search"}]}), "web_search"),
        (RESPONSES, responses_request(), json!({"input": image("input_image")}), "input_image"),
        (RESPONSES, responses_request(), json!({"background": true}), "background"),
        (MESSAGES, messages_request(), json!({"tools": [{"type": "bash_20250124", "name": "bash"}]}), "bash_20250124"),
        (MESSAGES, messages_request(), json!({"messages": image("image")}), "image"),
    ] {
        let response = server.post(route, &with_fields(&request, extra));
        assert_eq!(response.status(), 400, "{name}");
        let body: Value = response.json().unwrap();
        assert!(body["error"]["message"].as_str().unwrap().contains(name), "{body}");
    }
}
