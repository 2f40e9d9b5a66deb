//! Reads the parameters that several formats share.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rlhf_data::{check_template_kwargs, normalize_message};
use rlhf_model::{Penalties, Sampling};
use serde_json::{Map, Value, json};

use super::RequestContext;
use super::params::Params;
use crate::error::ApiError;
use crate::request::{CompletionRequest, PromptInput, ToolChoice};

const MAX_STOP_STRINGS: usize = 16;
const MAX_STOP_STRING_BYTES: usize = 1024;
/// A lower temperature is treated as 0. The scaled logits could overflow, and sampling is greedy in effect anyway.
const MIN_TEMPERATURE: f32 = 1e-4;
/// The `model` with which an agent calls the frozen starting model.
const REFERENCE_MODEL: &str = "reference";

/// Starts a request for one response, with the parameters that every format spells alike.
pub fn take_request(
    params: &mut Params,
    input: PromptInput,
    context: &RequestContext,
) -> Result<CompletionRequest, ApiError> {
    let key = match params.take::<i64>("seed")? {
        Some(seed) => [seed as u64, 0, 0, 0],
        None => [context.seed, context.request_number, 0, 0],
    };
    Ok(CompletionRequest {
        sampling: Some(take_sampling(params, context.sampling)?),
        penalties: take_penalties(params)?,
        ignore_eos: params.take_flag("ignore_eos")?,
        streams_text: params.take_flag("stream")?,
        role: params.take::<Value>("user")?.and_then(|user| user.as_str().map(String::from)),
        is_for_reference: params.take::<Value>("model")?.is_some_and(|model| model == REFERENCE_MODEL),
        ..CompletionRequest::new(input, key)
    })
}

pub fn take_token_limit(params: &mut Params, name: &str, minimum: usize) -> Result<Option<usize>, ApiError> {
    params.take_in_range(name, minimum..=u32::MAX as usize)
}

/// Reads vLLM's `chat_template_kwargs`, and adds the variables that other parameters imply, unless they are null.
pub fn take_template_args(
    params: &mut Params,
    implied: &[(&str, Value)],
) -> Result<Option<Map<String, Value>>, ApiError> {
    params.take_with("chat_template_kwargs", |value| {
        let mut args = serde_json::from_value::<Option<Map<String, Value>>>(value)?.unwrap_or_default();
        check_template_kwargs(&args)?;
        for (name, value) in implied.iter().filter(|(_, value)| !value.is_null()) {
            args.entry(*name).or_insert(value.clone());
        }
        Ok(if args.is_empty() { None } else { Some(args) })
    })
}

/// Converts messages in the form of chat completions to the form that a chat template takes.
pub fn parse_messages(messages: Vec<Value>) -> Result<Vec<Value>> {
    ensure!(!messages.is_empty(), "it is empty");
    let parse = |(index, message)| parse_message(message).with_context(|| format!("message {}", index + 1));
    messages.into_iter().enumerate().map(parse).collect()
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

/// Parses a list of tools. `to_function` converts one to the form of chat completions, which chat templates take.
pub fn parse_tools(value: Value, to_function: impl Fn(Value) -> Result<Value>) -> Result<Option<Vec<Value>>> {
    let given = serde_json::from_value::<Option<Vec<Value>>>(value)?.unwrap_or_default();
    let tools: Vec<Value> = given.into_iter().map(to_function).collect::<Result<_>>()?;
    ensure!(tools.iter().all(|tool| tool["function"]["name"].is_string()), "each tool needs a function's `name`");
    Ok(if tools.is_empty() { None } else { Some(tools) })
}

/// Refuses any tool that the API's vendor would run itself, such as `web_search`.
pub fn check_tool_type(tool: &Value, function_type: &str) -> Result<()> {
    let kind = tool["type"].as_str().with_context(|| format!("each tool needs the `type` {function_type}"))?;
    ensure!(kind == function_type, "rlhf has no hosted tools, such as `{kind}`; define it as a function that you run");
    Ok(())
}

/// Builds a tool in the form of chat completions from a flat one, whose schema is under `schema_key`.
pub fn function_tool(tool: &Value, schema_key: &str) -> Value {
    let mut function = json!({"name": tool["name"]});
    for (key, value) in [("description", &tool["description"]), ("parameters", &tool[schema_key])] {
        if !value.is_null() {
            function[key] = value.clone();
        }
    }
    if tool["strict"] == true {
        function["strict"] = true.into();
    }
    json!({"type": "function", "function": function})
}

/// Reads `tool_choice` and `parallel_tool_calls`, as either of OpenAI's chat formats writes them.
pub fn take_openai_tool_choice(params: &mut Params) -> Result<ToolChoice, ApiError> {
    let max_calls = if params.take("parallel_tool_calls")?.unwrap_or(true) { usize::MAX } else { 1 };
    let with_mode = |mode: &Value| match mode.as_str() {
        Some("none") => Ok(ToolChoice::up_to(0)),
        Some("auto") => Ok(ToolChoice::up_to(max_calls)),
        Some("required") => Ok(ToolChoice { is_required: true, ..ToolChoice::up_to(max_calls) }),
        _ => bail!("it must be none, auto, required, or the name of a function in an object"),
    };
    let name = |tool: &Value| {
        check_tool_type(tool, "function")?;
        let name = tool.get("function").unwrap_or(tool)["name"].as_str();
        Ok::<_, anyhow::Error>(name.context("it needs a function's `name`")?.to_owned())
    };
    params.take_with("tool_choice", |choice| match &choice {
        Value::Null => Ok(ToolChoice::up_to(max_calls)),
        Value::Object(_) if choice["type"] == "allowed_tools" => {
            let allowed = choice.get("allowed_tools").unwrap_or(&choice);
            let names = allowed["tools"].as_array().context("it needs a list of `tools`")?.iter().map(name);
            Ok(ToolChoice { names: Some(names.collect::<Result<_>>()?), ..with_mode(&allowed["mode"])? })
        }
        Value::Object(_) => Ok(ToolChoice::named(name(&choice)?)),
        mode => with_mode(mode),
    })
}

/// Returns the JSON schema that an output format asks for, or `None` for plain text.
pub fn parse_output_format(format: &Value) -> Result<Option<Value>> {
    if format.is_null() {
        return Ok(None);
    }
    match format["type"].as_str() {
        Some("text") => Ok(None),
        Some("json_object") => Ok(Some(json!({"type": "object"}))),
        Some("json_schema") => {
            let schema = &format.get("json_schema").unwrap_or(format)["schema"];
            ensure!(schema.is_object(), "it needs a `schema`, which is a JSON object");
            Ok(Some(schema.clone()))
        }
        _ => bail!("its `type` must be text, json_object or json_schema"),
    }
}

fn take_sampling(params: &mut Params, default: Sampling) -> Result<Sampling, ApiError> {
    let mut temperature = params.take_in_range("temperature", 0.0..=2.0)?.unwrap_or(default.temperature);
    if temperature < MIN_TEMPERATURE {
        temperature = 0.0;
    }
    let top_p = params.take_in_range("top_p", 0.0..=1.0)?.unwrap_or(default.top_p);
    let top_k = match params.take_in_range("top_k", -1..=i64::from(i32::MAX))? {
        None => default.top_k,
        // As in vLLM, 0 and -1 turn top-k off.
        Some(-1 | 0) => None,
        Some(k) => Some(k as usize),
    };
    Ok(Sampling { temperature, top_k, top_p })
}

/// Returns `None` if no penalty has any effect.
fn take_penalties(params: &mut Params) -> Result<Option<Arc<Penalties>>, ApiError> {
    let logit_bias: BTreeMap<u32, f32> = params.take("logit_bias")?.unwrap_or_default();
    if logit_bias.values().any(|bias| bias.abs() > 100.0) {
        return Err(ApiError::invalid("logit_bias", "each bias must be from -100 to 100"));
    }
    let penalties = Penalties {
        presence: params.take_in_range("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        frequency: params.take_in_range("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        repetition: params.take_in_range("repetition_penalty", 0.01..=100.0)?.unwrap_or(1.0),
        min_p: params.take_in_range("min_p", 0.0..=1.0)?.unwrap_or(0.0),
        logit_bias,
    };
    Ok(if penalties == Penalties::default() { None } else { Some(penalties.into()) })
}

pub fn parse_stop_strings(value: Value) -> Result<Vec<String>> {
    let list = if value.is_string() { json!([value]) } else { value };
    let strings = serde_json::from_value::<Option<Vec<String>>>(list)?.unwrap_or_default();
    let have_valid_lengths = strings.iter().all(|string| (1..=MAX_STOP_STRING_BYTES).contains(&string.len()));
    ensure!(
        strings.len() <= MAX_STOP_STRINGS && have_valid_lengths,
        "there may be up to {MAX_STOP_STRINGS} stop strings, each of 1 to {MAX_STOP_STRING_BYTES} bytes"
    );
    Ok(strings)
}
