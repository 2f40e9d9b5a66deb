//! Normalizes chat messages, tool calls and tool schemas from the formats of OpenAI, ShareGPT and ms-swift.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::record::{Record, nan_to_null, parse_embedded_json, preview, reject_media, same_name, to_text};

/// A pseudo-role for messages whose content is the assistant's tool calls.
const CALL_ROLE: &str = "call";
/// The fields with which OpenAI, ms-swift, axolotl and verl exclude a turn from the loss.
pub(crate) const LOSS_FLAGS: [&str; 8] =
    ["weight", "loss", "loss_mask", "loss_scale", "train", "train_detail", "trainable", "training"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    /// The message's text, with any parts concatenated. It may be empty beside a tool call.
    pub content: String,
    /// Further fields, such as `tool_calls`, for the chat template.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), other: Map::new() }
    }

    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    pub(crate) fn for_template(&self) -> Value {
        json!(self)
    }
}

/// A message in the two forms that a row keeps.
pub(crate) struct ParsedMessage {
    pub message: Message,
    /// The JSON that a chat template receives. It keeps content parts, and has normalized tool calls.
    pub template_json: Value,
}

/// Parses a prompt, which may be plain text, one message or a list of messages.
///
/// `is_padded` means that the file gives every struct the union of all fields, filled with nulls, as Parquet does.
pub(crate) fn parse_messages(prompt: &Value, is_padded: bool) -> Result<Vec<ParsedMessage>> {
    let as_user_message = |text: String| {
        let message = Message::user(text);
        Ok(vec![ParsedMessage { template_json: message.for_template(), message }])
    };
    let items = match (prompt, parse_embedded_json(prompt)?.into_owned()) {
        (Value::String(question), Value::Array(items)) if !items.iter().all(Value::is_object) => {
            return as_user_message(question.clone());
        }
        (_, Value::Array(items)) => items,
        (_, Value::Object(one)) if Record(&one).has("role")? && Record(&one).has("content")? => vec![one.into()],
        (Value::String(_) | Value::Number(_), _) => {
            ensure!(prompt != "", "it is empty");
            return as_user_message(to_text(prompt));
        }
        (other, _) => bail!("it is {}, not text or a list of messages", preview(other)),
    };
    ensure!(!items.is_empty(), "it is empty: there are no messages");
    let is_padded = is_padded && !prompt.is_string();
    let mut messages: Vec<ParsedMessage> = Vec::new();
    for (item, number) in items.iter().zip(1..) {
        let parsed = parse_message(item, is_padded).with_context(|| format!("message {number}"))?;
        let is_call = item["role"].as_str().or(item["from"].as_str()).and_then(standard_role) == Some(CALL_ROLE);
        // ms-swift gives each call its own message. Those are merged into the assistant's turn before them.
        if is_call
            && let Some(ParsedMessage { template_json: turn, .. }) = messages.last_mut()
            && turn["role"] == "assistant"
            && LOSS_FLAGS.iter().all(|flag| turn[flag] == parsed.template_json[flag])
        {
            let calls_of = |message: &Value| message["tool_calls"].as_array().cloned().unwrap_or_default();
            turn["tool_calls"] = [calls_of(turn), calls_of(&parsed.template_json)].concat().into();
        } else {
            messages.push(parsed);
        }
    }
    Ok(messages)
}

/// Normalizes a JSON message for a chat template. The server uses this too, so requests and files follow the same
/// rules.
pub fn normalize_message(item: &Value) -> Result<Value> {
    Ok(parse_message(item, false)?.template_json)
}

/// Returns whether a value has both a known role and content. Other JSON may have one of those keys by chance.
pub(crate) fn is_message(item: &Value) -> bool {
    let has_role = |key: &str| item[key].as_str().is_some_and(|role| standard_role(role).is_some());
    let has_any = |keys: &[&str]| keys.iter().any(|key| item.get(key).is_some());
    (has_role("role") && has_any(&["content", "tool_calls"])) || (has_role("from") && has_any(&["value"]))
}

/// Maps a role of OpenAI, ShareGPT or ms-swift to the role that chat templates expect.
fn standard_role(role: &str) -> Option<&'static str> {
    const ROLES: [(&str, &[&str]); 5] = [
        ("system", &["system", "developer"]),
        ("user", &["user", "human"]),
        ("assistant", &["assistant", "gpt", "chatgpt", "bing", "bard"]),
        ("tool", &["tool", "observation", "function", "tool_response", "function_response"]),
        (CALL_ROLE, &["function_call", "tool_call"]),
    ];
    let found = ROLES.iter().find(|(_, names)| names.iter().any(|name| same_name(name, role)));
    found.map(|(standard, _)| *standard)
}

/// Renames ShareGPT's `from` and `value` to `role` and `content`, and keeps the other fields.
fn from_sharegpt(mut fields: Map<String, Value>) -> Result<Map<String, Value>> {
    if fields.get("role").is_some_and(|role| !role.is_null()) {
        return Ok(fields);
    }
    let Some(Value::String(from)) = fields.shift_remove("from") else { return Ok(fields) };
    ensure!(
        standard_role(&from).is_some(),
        "it is from `{from}`, which is none of human, gpt, system, function_call and observation"
    );
    let content = fields.shift_remove("value").unwrap_or_default();
    fields.insert("role".into(), from.into());
    fields.insert("content".into(), content);
    Ok(fields)
}

fn parse_message(item: &Value, is_padded: bool) -> Result<ParsedMessage> {
    let is_padded = is_padded && !item.is_string();
    let fields = match parse_embedded_json(item)?.into_owned() {
        Value::Object(fields) => from_sharegpt(fields)?,
        other => bail!("it is {}, not a role and content", preview(&other)),
    };
    let record = Record(&fields);
    reject_media(record)?;
    let role = record.get("role")?.context("it has no `role`")?;
    let role = role.as_str().with_context(|| format!("its `role` is {}, not text", preview(role)))?;
    let mut role = standard_role(role).unwrap_or(role);
    let is_other =
        |(name, value): &(&String, &Value)| !value.is_null() && !same_name(name, "role") && !same_name(name, "content");
    let mut other: Map<_, _> =
        fields.iter().filter(is_other).map(|(name, value)| (name.clone(), nan_to_null(value.clone()))).collect();

    let mut given = record.get("content")?;
    if role == CALL_ROLE {
        role = "assistant";
        other.insert("tool_calls".into(), given.take().cloned().context("it has no `content`")?);
    }
    let calls = other.get("tool_calls").or(other.get("function_call"));
    let calls = calls.map(|calls| parse_tool_calls(calls, is_padded)).transpose().context("`tool_calls`")?;
    let calls = calls.filter(|calls| !calls.is_empty());
    let content = match given {
        Some(text @ Value::String(_)) => text.clone(),
        // OpenAI's API allows content to be a list of parts.
        Some(Value::Array(parts)) => parts.iter().map(parse_text_part).collect::<Result<_>>()?,
        Some(content) => bail!("its `content` is {}, not text", preview(content)),
        None if calls.is_some() => Value::Null,
        None => bail!("it has no `content`"),
    };

    let message = Message { role: role.into(), content: content_text(&content), other };
    let mut template_json = Map::from_iter([("role".into(), role.into())]);
    if !content.is_null() || record.has("content")? {
        template_json.insert("content".into(), content);
    }
    for (name, value) in &message.other {
        if name == "tool_calls" || name == "function_call" {
            // Templates treat the field's presence as a call, so an empty one is left out.
            if let Some(calls) = &calls {
                template_json.insert("tool_calls".into(), calls[..].into());
            }
        } else {
            let value = if is_padded { drop_null_fields(value.clone()) } else { value.clone() };
            template_json.insert(name.clone(), value);
        }
    }
    Ok(ParsedMessage { message, template_json: template_json.into() })
}

/// Converts one call or a list of calls to OpenAI's form, except that the arguments are an object, as templates expect.
fn parse_tool_calls(given: &Value, is_padded: bool) -> Result<Vec<Value>> {
    let calls = match parse_embedded_json(given)?.into_owned() {
        Value::Object(_) if is_padded && !given.is_string() => vec![drop_null_fields(given.clone())],
        one @ Value::Object(_) => vec![one],
        _ => match parse_object_list(given, is_padded)? {
            Value::Array(calls) => calls,
            other => bail!("it is {}, not a list of calls", preview(&other)),
        },
    };
    let normalize = |mut call: Value| {
        if let Some(fields) = call.as_object_mut().filter(|fields| !fields.contains_key("function")) {
            let id = fields.shift_remove("id");
            fields.shift_remove("type");
            call = json!({"type": "function", "function": call});
            if let Some(id) = id {
                call["id"] = id;
            }
        }
        ensure!(call["function"]["name"].is_string(), "the call {} has no `name`", preview(&call));
        let arguments = &mut call["function"]["arguments"];
        let text = arguments.as_str().map(str::trim);
        if arguments.is_null() || text == Some("") {
            *arguments = json!({});
        } else if let Some(parsed) = text.and_then(|text| serde_json::from_str(text).ok()) {
            *arguments = parsed;
        }
        Ok(call)
    };
    calls.into_iter().map(normalize).collect()
}

fn parse_text_part(part: &Value) -> Result<Value> {
    match part["type"].as_str() {
        Some("text") if part["text"].is_string() => Ok(drop_null_fields(nan_to_null(part.clone()))),
        Some(kind) if kind != "text" => bail!(
            "its `content` has a part of the type `{}`, and rlhf reads text only, not images, videos or sound; remove \
             the row",
            kind.escape_debug()
        ),
        _ => bail!("its `content` holds {}, not a part with a `type` and a `text`", preview(part)),
    }
}

/// Returns a message's content as one string, concatenating any parts.
pub fn content_text(content: &Value) -> String {
    match content {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        content => content.as_str().unwrap_or_default().into(),
    }
}

/// Normalizes a row's tool schemas. Null fields are always dropped, because Parquet's padding survives in JSON files
/// that were converted from it.
pub(crate) fn parse_tools(tools: &Value, is_padded: bool) -> Result<Value> {
    if tools.as_str().is_some_and(|text| text.trim().is_empty()) {
        return Ok(json!([]));
    }
    Ok(match drop_nulls_except(parse_object_list(&nan_to_null(tools.clone()), is_padded)?, &["default", "const"]) {
        Value::Array(tools) => tools.into_iter().map(wrap_bare_schema).collect(),
        other => other,
    })
}

/// Wraps one of ShareGPT's bare schemas in the `function` object that templates expect.
fn wrap_bare_schema(mut tool: Value) -> Value {
    let is_bare = tool["name"].is_string() && (tool["type"].is_null() || tool["type"] == "function");
    let Some(fields) = tool.as_object_mut().filter(|_| is_bare) else { return tool };
    fields.shift_remove("type");
    json!({"type": "function", "function": tool})
}

/// Parses a list of objects. The list, or each object, may be JSON in a string, in which case it has no padding.
fn parse_object_list(list: &Value, is_padded: bool) -> Result<Value> {
    let whole = parse_embedded_json(list)?;
    if let Cow::Borrowed(Value::String(text)) = &whole {
        let start = text.trim_start().strip_prefix('[').map(str::trim_start);
        ensure!(!start.is_some_and(|rest| rest.starts_with('{')), "it is not valid JSON; save it with json.dumps");
    }
    let Value::Array(items) = &*whole else { return Ok(list.clone()) };
    let object = |item: &Value| match item {
        Value::Object(_) if is_padded && !list.is_string() => Ok(drop_null_fields(item.clone())),
        _ => parse_embedded_json(item).map(Cow::into_owned),
    };
    items.iter().map(object).collect()
}

pub(crate) fn drop_null_fields(value: Value) -> Value {
    drop_nulls_except(value, &[])
}

/// Recursively drops null fields. Fields named in `kept` are left untouched, with everything in them.
fn drop_nulls_except(value: Value, kept: &[&str]) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(|item| drop_nulls_except(item, kept)).collect(),
        Value::Object(fields) => {
            let field = |(name, value): (String, Value)| match value {
                value if kept.contains(&&*name) => Some((name, value)),
                Value::Null => None,
                value => Some((name, drop_nulls_except(value, kept))),
            };
            fields.into_iter().filter_map(field).collect()
        }
        value => value,
    }
}
