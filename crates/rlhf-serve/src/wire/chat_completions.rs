//! The format of `/v1/chat/completions`.

use anyhow::Context;
use serde_json::{Value, json};

use super::choice::{Choice, ChoiceFormat, FormatParams, MAX_TOP_LOG_PROBS};
use super::common_params::{
    check_tool_type, parse_messages, parse_output_format, parse_tools, take_openai_tool_choice, take_template_args,
};
use super::params::Params;
use crate::error::ApiError;
use crate::request::PromptInput;

pub struct ChatCompletions;

impl ChoiceFormat for ChatCompletions {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const DEFAULT_MAX_TOKENS: Option<usize> = None;
    const SUPPORTS_ECHO: bool = false;
    const HAS_TOP_LEVEL_PROMPT_IDS: bool = true;

    fn parse(params: &mut Params) -> Result<FormatParams, ApiError> {
        let effort = params.take::<String>("reasoning_effort")?;
        let as_list = |messages| serde_json::from_value(messages).ok().context("it must be a list of messages");
        let as_function = |tool| check_tool_type(&tool, "function").map(|()| tool);
        let prompt = PromptInput::Chat {
            messages: params.take_with("messages", |messages| parse_messages(as_list(messages)?))?,
            tools: params.take_with("tools", |tools| parse_tools(tools, as_function))?,
            args: take_template_args(params, &[("reasoning_effort", effort.into())])?,
        };
        let wants_log_probs = params.take_flag("logprobs")?;
        let top_log_probs = params.take_in_range("top_logprobs", 0..=MAX_TOP_LOG_PROBS)?.unwrap_or(0);
        if top_log_probs > 0 && !wants_log_probs {
            return Err(ApiError::invalid("top_logprobs", "it needs `logprobs` to be true"));
        }
        Ok(FormatParams {
            prompts: vec![prompt],
            top_log_probs: wants_log_probs.then_some(top_log_probs),
            tool_choice: take_openai_tool_choice(params)?,
            response_schema: params.take_with("response_format", |format| parse_output_format(&format))?,
        })
    }

    fn content(choice: &Choice) -> (&'static str, Value) {
        let has_only_calls = choice.text.is_empty() && choice.tool_calls().is_some();
        let mut message = if has_only_calls { json!({"content": null}) } else { json!({"content": choice.text}) };
        if choice.positions.start == 0 {
            message["role"] = "assistant".into();
        }
        if !choice.reasoning.is_empty() {
            message["reasoning_content"] = choice.reasoning.into();
        }
        if let Some(reply) = choice.reply
            && let Some(calls) = choice.tool_calls()
        {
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
