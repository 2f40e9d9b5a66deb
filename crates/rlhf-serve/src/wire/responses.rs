//! The format of OpenAI's `/v1/responses`.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::common_params::{
    check_tool_type, function_tool, parse_messages, parse_output_format, parse_tools, take_openai_tool_choice,
    take_request, take_template_args, take_token_limit,
};
use super::items::{Item, ItemFormat, ItemKind};
use super::{Params, RequestContext, ResponseStore, openai_error_body, unix_time};
use crate::error::ApiError;
use crate::generator::FinishReason;
use crate::reply::Reply;
use crate::request::{CompletionRequest, PromptInput};
use crate::response_stream::ResponseStream;

/// A response repeats these parameters of its request.
const REPEATED_PARAMETERS: [&str; 11] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
];
/// A request may refer to this many bytes of stored items, which is as much as its body could hold.
const MAX_REFERENCED_BYTES: usize = 8 << 20;

pub struct Responses {
    /// The random part of the ids of the response and its items.
    serial: String,
    /// The response before it has any output.
    empty_response: Value,
    /// All input items, with those of any earlier responses.
    input: Vec<Value>,
    /// `None` if the request says `store: false`.
    store: Option<Arc<ResponseStore>>,
}

impl ItemFormat for Responses {
    const EVENT_NUMBER_FIELD: Option<&str> = Some("sequence_number");

    fn parse(params: &mut Params, context: RequestContext) -> Result<(CompletionRequest, Self), ApiError> {
        let serial = format!("{:032x}", rand::random::<u128>());
        let empty_response = empty_response(&serial, params, &context);
        let mut input = take_previous_items(params, &context.stored_responses)?;
        input.extend(params.take_with("input", |input| parse_input(input, &context.stored_responses))?);
        let instructions = params.take("instructions")?;
        let effort = params.take::<Value>("reasoning")?.unwrap_or_default()["effort"].clone();
        let as_function = |tool| check_tool_type(&tool, "function").map(|()| function_tool(&tool, "parameters"));
        let prompt = PromptInput::Chat {
            messages: to_messages(instructions, &input).map_err(|error| ApiError::invalid("input", error))?,
            tools: params.take_with("tools", |tools| parse_tools(tools, as_function))?,
            args: take_template_args(params, &[("reasoning_effort", effort)])?,
        };
        params.take_with("include", check_included_fields)?;
        // These are about hosted tools and the padding of events, of which there are none.
        params.take::<Value>("max_tool_calls")?;
        params.take::<Value>("stream_options")?;
        let request = CompletionRequest {
            max_tokens: take_token_limit(params, "max_output_tokens", 1)?,
            tool_choice: take_openai_tool_choice(params)?,
            response_schema: params.take_with("text", |text| parse_output_format(&text["format"]))?,
            ..take_request(params, prompt, &context)?
        };
        let store = params.take("store")?.unwrap_or(true).then_some(context.stored_responses);
        Ok((request, Self { serial, empty_response, input, store }))
    }

    fn start_events(&self, _: &ResponseStream) -> Vec<Value> {
        ["response.created", "response.in_progress"]
            .map(|kind| json!({"type": kind, "response": self.empty_response}))
            .into()
    }

    fn item_start_events(&self, item: &Item) -> Vec<Value> {
        let mut started = self.output_item(item);
        started["status"] = "in_progress".into();
        let Some(part) = content_part(item) else { return vec![item_event("added", item, started)] };
        started["content"] = json!([]);
        vec![item_event("added", item, started), self.part_event("content_part.added", item, "part", part)]
    }

    fn item_delta_event(&self, item: &Item, delta: &str) -> Value {
        self.part_event(&format!("{}.delta", text_name(item)), item, "delta", delta.into())
    }

    fn item_end_events(&self, item: &Item) -> Vec<Value> {
        let text_event =
            |field| self.part_event(&format!("{}.done", text_name(item)), item, field, item.text.as_str().into());
        let mut events = match content_part(item) {
            Some(part) => vec![text_event("text"), self.part_event("content_part.done", item, "part", part)],
            None => vec![text_event("arguments")],
        };
        events.push(item_event("done", item, self.output_item(item)));
        events
    }

    fn finish(&mut self, items: &[Item], reply: &Reply, stream: &ResponseStream) -> Value {
        let output = Vec::from_iter(items.iter().map(|item| self.output_item(item)));
        if let Some(store) = &self.store {
            store.insert(&format!("resp_{}", self.serial), &self.input, &output);
        }
        let reasoning = reply.parsed.reasoning.as_deref().unwrap_or_default();
        let mut response = self.empty_response.clone();
        response["output"] = output.into();
        response["status"] = "completed".into();
        if reply.finish == FinishReason::Length {
            response["status"] = "incomplete".into();
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["usage"] = json!({
            "input_tokens": stream.prompt.len(),
            "input_tokens_details": {"cached_tokens": stream.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.tokens.len(),
            "output_tokens_details": {"reasoning_tokens": stream.count_tokens(reasoning).min(reply.tokens.len())},
            "total_tokens": stream.prompt.len() + reply.tokens.len(),
        });
        response
    }

    fn end_events(&self, body: &Value) -> Vec<Value> {
        let kind = format!("response.{}", body["status"].as_str().unwrap_or_default());
        vec![json!({"type": kind, "response": body})]
    }

    fn error_body(error: &ApiError) -> Value {
        openai_error_body(error)
    }

    fn error_event(error: &ApiError) -> Value {
        let mut event = openai_error_body(error);
        event["type"] = "error".into();
        event["code"] = error.code.into();
        event["message"] = error.message.as_str().into();
        event
    }
}

impl Responses {
    /// An item's id holds its response's serial, by which a reference to it is resolved.
    fn item_id(&self, item: &Item) -> String {
        let prefix = match item.kind {
            ItemKind::Reasoning => "rs",
            ItemKind::Text => "msg",
            ItemKind::Call { .. } => "fc",
        };
        format!("{prefix}_{}_{}", self.serial, item.index)
    }

    fn output_item(&self, item: &Item) -> Value {
        let mut output = match &item.kind {
            ItemKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": [content_part(item)]}),
            ItemKind::Text => json!({"type": "message", "role": "assistant", "content": [content_part(item)]}),
            ItemKind::Call { id, name } => {
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": item.text})
            }
        };
        output["id"] = self.item_id(item).into();
        output["status"] = "completed".into();
        output
    }

    /// Builds an event about the text within an item.
    fn part_event(&self, name: &str, item: &Item, field: &str, value: Value) -> Value {
        let mut event = json!({"type": format!("response.{name}"), "item_id": self.item_id(item), "output_index": item.index, field: value});
        match &item.kind {
            ItemKind::Call { name, .. } => event["name"] = name.as_str().into(),
            ItemKind::Reasoning | ItemKind::Text => event["content_index"] = 0.into(),
        }
        if name.starts_with("output_text") {
            event["logprobs"] = json!([]);
        }
        event
    }
}

fn item_event(stage: &str, item: &Item, output: Value) -> Value {
    json!({"type": format!("response.output_item.{stage}"), "output_index": item.index, "item": output})
}

/// Returns the API's name for an item's text.
fn text_name(item: &Item) -> &'static str {
    match item.kind {
        ItemKind::Reasoning => "reasoning_text",
        ItemKind::Text => "output_text",
        ItemKind::Call { .. } => "function_call_arguments",
    }
}

fn content_part(item: &Item) -> Option<Value> {
    match item.kind {
        ItemKind::Reasoning => Some(json!({"type": "reasoning_text", "text": item.text})),
        ItemKind::Text => Some(json!({"type": "output_text", "text": item.text, "annotations": [], "logprobs": []})),
        ItemKind::Call { .. } => None,
    }
}

fn empty_response(serial: &str, params: &Params, context: &RequestContext) -> Value {
    let mut response = json!({
        "id": format!("resp_{serial}"),
        "object": "response",
        "created_at": unix_time(),
        "model": context.model_name,
        "status": "in_progress",
        "error": null,
        "incomplete_details": null,
        "output": [],
        "parallel_tool_calls": true,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "usage": null,
    });
    for name in REPEATED_PARAMETERS {
        if let Some(value) = params.peek(name) {
            response[name] = value.clone();
        }
    }
    response
}

/// Returns the input and output items of the response that `previous_response_id` names.
fn take_previous_items(params: &mut Params, store: &ResponseStore) -> Result<Vec<Value>, ApiError> {
    let Some(id) = params.take::<String>("previous_response_id")? else { return Ok(Vec::new()) };
    let Some((input, output)) = store.input(&id).zip(store.output(&id)) else {
        let message = format!("{id} is not stored, or has been forgotten; send the whole conversation as `input`");
        return Err(ApiError {
            code: "previous_response_not_found",
            ..ApiError::invalid("previous_response_id", message)
        });
    };
    Ok([input, output].concat())
}

/// Returns the input's items, with each reference replaced by the item that it names.
fn parse_input(input: Value, store: &ResponseStore) -> Result<Vec<Value>> {
    let mut items = match input {
        Value::Null => Vec::new(),
        Value::String(text) => vec![json!({"role": "user", "content": text})],
        Value::Array(items) => items,
        _ => bail!("it must be text or a list of items"),
    };
    let mut referenced_bytes = 0;
    for item in &mut items {
        let is_reference = item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null());
        let Some(id) = item["id"].as_str().filter(|_| is_reference) else { continue };
        let output = store.output(&format!("resp_{}", id.split('_').nth(1).unwrap_or_default()));
        let stored = output.into_iter().flatten().find(|stored| stored["id"] == id);
        *item = stored.with_context(|| format!("the item {id} is not stored; send the item itself"))?;
        referenced_bytes += item.to_string().len();
        ensure!(referenced_bytes <= MAX_REFERENCED_BYTES, "it refers to over {MAX_REFERENCED_BYTES} bytes of items");
    }
    Ok(items)
}

/// Converts items to chat messages. The reasoning, text and calls of one reply become one message.
fn to_messages(instructions: Option<String>, items: &[Value]) -> Result<Vec<Value>> {
    let instructions = instructions.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| json!({"role": "system", "content": text})));
    for (index, item) in items.iter().enumerate() {
        add_item(&mut messages, item).with_context(|| format!("item {}", index + 1))?;
    }
    parse_messages(messages)
}

fn add_item(messages: &mut Vec<Value>, item: &Value) -> Result<()> {
    match item["type"].as_str().unwrap_or("message") {
        "message" if item["role"] == "assistant" => {
            reply_without(messages, &["content"])["content"] = chat_content(&item["content"])?;
        }
        "message" => messages.push(json!({"role": item["role"], "content": chat_content(&item["content"])?})),
        "reasoning" => {
            let parts = item["content"].as_array().into_iter().flatten();
            let text: String = parts.filter_map(|part| part["text"].as_str()).collect();
            if !text.is_empty() {
                reply_without(messages, &["reasoning_content", "content", "tool_calls"])["reasoning_content"] =
                    text.into();
            }
        }
        "function_call" => {
            let function = json!({"name": item["name"], "arguments": item["arguments"]});
            let call = json!({"id": item["call_id"], "type": "function", "function": function});
            match &mut reply_without(messages, &[])["tool_calls"] {
                Value::Array(calls) => calls.push(call),
                calls => *calls = json!([call]),
            }
        }
        "function_call_output" => {
            let content = chat_content(&item["output"])?;
            messages.push(json!({"role": "tool", "tool_call_id": item["call_id"], "content": content}));
        }
        other => bail!("rlhf does not support items of the type `{other}`"),
    }
    Ok(())
}

/// Returns the last message if it is the assistant's and has none of `fields`, and otherwise adds such a message.
fn reply_without<'a>(messages: &'a mut Vec<Value>, fields: &[&str]) -> &'a mut Value {
    let is_open = |last: &Value| last["role"] == "assistant" && fields.iter().all(|field| last[field].is_null());
    if !messages.last().is_some_and(is_open) {
        messages.push(json!({"role": "assistant"}));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

fn chat_content(content: &Value) -> Result<Value> {
    let Some(parts) = content.as_array() else { return Ok(content.clone()) };
    let to_text = |part: &Value| match part["type"].as_str().unwrap_or_default() {
        "input_text" | "output_text" | "text" => Ok(json!({"type": "text", "text": part["text"]})),
        "refusal" => Ok(json!({"type": "text", "text": part["refusal"]})),
        other => bail!("it has a part of the type `{other}`, and rlhf reads only text"),
    };
    parts.iter().map(to_text).collect()
}

/// The other fields that `include` can name belong to hosted tools and to encrypted reasoning, so they never occur.
fn check_included_fields(fields: Value) -> Result<()> {
    let wants_log_probs =
        fields.as_array().is_some_and(|fields| fields.contains(&"message.output_text.logprobs".into()));
    ensure!(!wants_log_probs, "this route gives no log-probabilities; use /v1/chat/completions");
    Ok(())
}
