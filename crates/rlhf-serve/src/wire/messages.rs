//! The format of Anthropic's `/v1/messages`.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::common_params::{
    check_tool_type, function_tool, parse_messages, parse_output_format, parse_stop_strings, parse_tools, take_request,
    take_template_args, take_token_limit,
};
use super::items::{Item, ItemFormat, ItemKind};
use super::{Params, RequestContext};
use crate::error::ApiError;
use crate::generator::FinishReason;
use crate::reply::Reply;
use crate::request::{CompletionRequest, PromptInput, ToolChoice};
use crate::response_stream::ResponseStream;

pub struct Messages {
    id: String,
    model_name: String,
}

impl ItemFormat for Messages {
    const EVENT_NUMBER_FIELD: Option<&str> = None;

    fn parse(params: &mut Params, context: RequestContext) -> Result<(CompletionRequest, Self), ApiError> {
        if params.peek("thread").is_some() {
            // With this code, Anthropic's clients go on by sending the whole conversation.
            let error = ApiError::invalid("thread", "rlhf holds no threads; send the whole conversation");
            return Err(ApiError { code: "thread_unsupported_request", ..error });
        }
        let system = params.take_with("system", |system| chat_content(&system))?;
        let thinks = params.take::<Value>("thinking")?.map(|thinking| thinking["type"] != "disabled");
        let output_config = params.take::<Value>("output_config")?.unwrap_or_default();
        let output_format = params.take("output_format")?.unwrap_or(output_config["format"].clone());
        let implied_args = [("enable_thinking", thinks.into()), ("reasoning_effort", output_config["effort"].clone())];
        let prompt = PromptInput::Chat {
            messages: params.take_with("messages", |messages| to_chat_messages(system, &messages))?,
            tools: params.take_with("tools", |tools| parse_tools(tools, to_function))?,
            args: take_template_args(params, &implied_args)?,
        };
        let metadata = params.take::<Value>("metadata")?.unwrap_or_default();
        let request = CompletionRequest {
            max_tokens: take_token_limit(params, "max_tokens", 1)?,
            stop: params.take_with("stop_sequences", parse_stop_strings)?,
            tool_choice: params.take_with("tool_choice", parse_tool_choice)?,
            response_schema: parse_output_format(&output_format)
                .map_err(|error| ApiError::invalid("output_config", error))?,
            role: metadata["user_id"].as_str().map(String::from),
            ..take_request(params, prompt, &context)?
        };
        Ok((request, Self { id: format!("msg_{:032x}", rand::random::<u128>()), model_name: context.model_name }))
    }

    fn start_events(&self, stream: &ResponseStream) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.empty_message(stream)})]
    }

    fn item_start_events(&self, item: &Item) -> Vec<Value> {
        vec![json!({"type": "content_block_start", "index": item.index, "content_block": content_block(item)})]
    }

    fn item_delta_event(&self, item: &Item, delta: &str) -> Value {
        let delta = match item.kind {
            ItemKind::Reasoning => json!({"type": "thinking_delta", "thinking": delta}),
            ItemKind::Text => json!({"type": "text_delta", "text": delta}),
            ItemKind::Call { .. } => json!({"type": "input_json_delta", "partial_json": delta}),
        };
        json!({"type": "content_block_delta", "index": item.index, "delta": delta})
    }

    fn item_end_events(&self, item: &Item) -> Vec<Value> {
        vec![json!({"type": "content_block_stop", "index": item.index})]
    }

    fn finish(&mut self, items: &[Item], reply: &Reply, stream: &ResponseStream) -> Value {
        let stop_reason = if reply.finish == FinishReason::Length {
            "max_tokens"
        } else if reply.parsed.calls.iter().any(Result::is_ok) {
            "tool_use"
        } else if reply.stop_string.is_some() {
            "stop_sequence"
        } else {
            "end_turn"
        };
        let mut message = self.empty_message(stream);
        message["content"] = items.iter().map(content_block).collect();
        message["stop_reason"] = stop_reason.into();
        message["stop_sequence"] = reply.stop_string.as_deref().into();
        message["usage"]["output_tokens"] = reply.tokens.len().into();
        message
    }

    fn end_events(&self, body: &Value) -> Vec<Value> {
        let delta = json!({"stop_reason": body["stop_reason"], "stop_sequence": body["stop_sequence"]});
        vec![json!({"type": "message_delta", "delta": delta, "usage": body["usage"]}), json!({"type": "message_stop"})]
    }

    fn error_body(error: &ApiError) -> Value {
        let kind = match error.status {
            401 => "authentication_error",
            403 => "permission_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": error.message, "details": {"error_code": error.code}}})
    }

    fn error_event(error: &ApiError) -> Value {
        Self::error_body(error)
    }
}

impl Messages {
    fn empty_message(&self, stream: &ResponseStream) -> Value {
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": {"input_tokens": stream.prompt.len(), "output_tokens": 0},
        })
    }
}

fn content_block(item: &Item) -> Value {
    match &item.kind {
        ItemKind::Reasoning => json!({"type": "thinking", "thinking": item.text, "signature": ""}),
        ItemKind::Text => json!({"type": "text", "text": item.text}),
        ItemKind::Call { id, name } => {
            // A call that has only just started has no arguments.
            let input = serde_json::from_str(&item.text).unwrap_or(json!({}));
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

fn to_function(tool: Value) -> Result<Value> {
    if !tool["type"].is_null() {
        check_tool_type(&tool, "custom")?;
    }
    Ok(function_tool(&tool, "input_schema"))
}

fn parse_tool_choice(choice: Value) -> Result<ToolChoice> {
    let optional = ToolChoice::up_to(if choice["disable_parallel_tool_use"] == true { 1 } else { usize::MAX });
    match choice["type"].as_str() {
        None if choice.is_null() => Ok(optional),
        Some("auto") => Ok(optional),
        Some("any") => Ok(ToolChoice { is_required: true, ..optional }),
        Some("tool") => Ok(ToolChoice::named(choice["name"].as_str().context("it needs the tool's `name`")?.into())),
        Some("none") => Ok(ToolChoice::up_to(0)),
        _ => bail!("its `type` must be auto, any, tool or none"),
    }
}

fn to_chat_messages(system: Value, messages: &Value) -> Result<Vec<Value>> {
    let messages = messages.as_array().context("it must be a list of messages")?;
    ensure!(
        messages.last().is_none_or(|last| last["role"] != "assistant"),
        "it ends with the assistant's message, and rlhf does not continue one; end with the user's"
    );
    let mut converted = Vec::new();
    if system != "" && system != json!([]) {
        converted.push(json!({"role": "system", "content": system}));
    }
    for (index, message) in messages.iter().enumerate() {
        add_message(&mut converted, message).with_context(|| format!("message {}", index + 1))?;
    }
    parse_messages(converted)
}

/// Each tool result in a user's message becomes a message of its own, before the user's text.
fn add_message(converted: &mut Vec<Value>, message: &Value) -> Result<()> {
    let mut chat_message = json!({"role": message["role"], "content": message["content"]});
    let Some(blocks) = message["content"].as_array() else {
        converted.push(chat_message);
        return Ok(());
    };
    let mut texts = Vec::new();
    let mut calls = Vec::new();
    for block in blocks {
        match block["type"].as_str().unwrap_or_default() {
            "thinking" => chat_message["reasoning_content"] = block["thinking"].clone(),
            "redacted_thinking" => {}
            "tool_use" => {
                let function = json!({"name": block["name"], "arguments": block["input"]});
                calls.push(json!({"id": block["id"], "type": "function", "function": function}));
            }
            "tool_result" => {
                let content = chat_content(&block["content"])?;
                converted.push(json!({"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}));
            }
            _ => texts.push(text_part(block)?),
        }
    }
    let has_only_results = !blocks.is_empty() && blocks.iter().all(|block| block["type"] == "tool_result");
    chat_message["content"] = if texts.is_empty() { "".into() } else { texts.into() };
    if !calls.is_empty() {
        chat_message["tool_calls"] = calls.into();
    }
    if !has_only_results {
        converted.push(chat_message);
    }
    Ok(())
}

fn chat_content(content: &Value) -> Result<Value> {
    match content {
        Value::Null => Ok("".into()),
        Value::Array(blocks) => blocks.iter().map(text_part).collect(),
        text => Ok(text.clone()),
    }
}

fn text_part(block: &Value) -> Result<Value> {
    let kind = block["type"].as_str().unwrap_or_default();
    ensure!(kind == "text", "it has a block of the type `{kind}`, and rlhf reads only text, thinking and tool use");
    Ok(json!({"type": "text", "text": block["text"]}))
}
