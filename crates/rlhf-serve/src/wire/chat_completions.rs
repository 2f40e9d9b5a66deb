//! The format of `/v1/chat/completions`.

use anyhow::{Context, Result, bail, ensure};
use rlhf_data::{check_template_kwargs, normalize_message};
use serde_json::{Map, Value, json};

use super::format::{Choice, FormatParams, MAX_TOP_LOG_PROBS, WireFormat};
use super::params::Params;
use crate::error::ApiError;
use crate::request::PromptInput;

pub struct ChatCompletions;

impl WireFormat for ChatCompletions {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const DEFAULT_MAX_TOKENS: Option<usize> = None;
    const SUPPORTS_ECHO: bool = false;
    const HAS_TOP_LEVEL_PROMPT_IDS: bool = true;

    fn parse(params: &mut Params) -> Result<FormatParams, ApiError> {
        let prompt = PromptInput::Chat {
            messages: params.take_with("messages", parse_messages)?,
            tools: params.take_with("tools", parse_tools)?,
            args: params.take_with("chat_template_kwargs", parse_template_args)?,
        };
        let wants_log_probs = params.take_flag("logprobs")?;
        let top_log_probs = params.take_in_range("top_logprobs", 0..=MAX_TOP_LOG_PROBS)?.unwrap_or(0);
        if top_log_probs > 0 && !wants_log_probs {
            return Err(ApiError::invalid("top_logprobs", "it needs `logprobs` to be true"));
        }
        Ok(FormatParams {
            prompts: vec![prompt],
            top_log_probs: wants_log_probs.then_some(top_log_probs),
            max_tool_calls: take_max_tool_calls(params)?,
        })
    }

    fn content(choice: &Choice) -> (&'static str, Value) {
        let has_only_calls = choice.text.is_empty() && choice.tool_calls().is_some();
        let mut message = if has_only_calls { json!({"content": null}) } else { json!({"content": choice.text}) };
        if choice.positions.start == 0 {
            message["role"] = "assistant".into();
        }
        if let Some(reply) = choice.reply {
            if let Some(reasoning) = &reply.parsed.reasoning {
                message["reasoning_content"] = reasoning.as_str().into();
            }
            if let Some(calls) = choice.tool_calls() {
                let mut calls = calls.clone();
                for (index, (call, parsed)) in calls.iter_mut().zip(reply.parsed.calls.iter().flatten()).enumerate() {
                    // Templates take the arguments as an object, but the API sends them as JSON text.
                    call["function"]["arguments"] = parsed.arguments_json.as_str().into();
                    if choice.is_chunk {
                        call["index"] = index.into();
                    }
                }
                message["tool_calls"] = calls.into();
            }
        }
        (if choice.is_chunk { "delta" } else { "message" }, message)
    }

    fn log_probs(choice: &Choice) -> Value {
        let entry = |token: u32, log_prob: f32| {
            let text = choice.token_text(token);
            // Decoding cannot recover the bytes of a token that holds part of a character.
            let bytes = if text.contains(char::REPLACEMENT_CHARACTER) { None } else { Some(text.as_bytes()) };
            json!({"token": text, "logprob": log_prob, "bytes": bytes})
        };
        let mut content = Vec::new();
        for position in choice.token_log_probs() {
            let mut sampled = entry(position.token, position.log_prob);
            sampled["top_logprobs"] = position.top.iter().map(|&(token, log_prob)| entry(token, log_prob)).collect();
            content.push(sampled);
        }
        json!({"content": content})
    }
}

fn take_max_tool_calls(params: &mut Params) -> Result<usize, ApiError> {
    let allows_parallel_calls = params.take("parallel_tool_calls")?.unwrap_or(true);
    let max_calls = if allows_parallel_calls { usize::MAX } else { 1 };
    params.take_with("tool_choice", |tool_choice| match tool_choice.as_str() {
        Some("none") => Ok(0),
        Some("auto") => Ok(max_calls),
        None if tool_choice.is_null() => Ok(max_calls),
        _ => bail!("rlhf cannot make the model call a tool; use `auto` or `none`"),
    })
}

fn parse_messages(value: Value) -> Result<Vec<Value>> {
    let Value::Array(items) = value else { bail!("it must be a list of messages") };
    ensure!(!items.is_empty(), "it is empty");
    let mut messages = Vec::new();
    for (index, item) in items.into_iter().enumerate() {
        messages.push(parse_message(item).with_context(|| format!("message {}", index + 1))?);
    }
    Ok(messages)
}

fn parse_message(mut message: Value) -> Result<Value> {
    ensure!(message.is_object(), "it is not an object");
    match message["role"].as_str() {
        Some("assistant") if message["content"].is_null() => message["content"] = "".into(),
        Some("system" | "developer" | "user" | "assistant" | "tool") => {}
        _ => bail!("its `role` must be system, developer, user, assistant or tool"),
    }
    normalize_message(&message)
}

fn parse_tools(value: Value) -> Result<Option<Vec<Value>>> {
    let tools = serde_json::from_value::<Option<Vec<Value>>>(value)?.unwrap_or_default();
    let is_function = |tool: &Value| tool["type"] == "function" && tool["function"]["name"].is_string();
    ensure!(tools.iter().all(is_function), "each tool needs the `type` function, and a `function` with a `name`");
    Ok(if tools.is_empty() { None } else { Some(tools) })
}

fn parse_template_args(value: Value) -> Result<Option<Map<String, Value>>> {
    let args = serde_json::from_value::<Option<Map<String, Value>>>(value)?.unwrap_or_default();
    check_template_kwargs(&args)?;
    Ok(if args.is_empty() { None } else { Some(args) })
}
