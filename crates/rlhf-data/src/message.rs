//! A prompt's messages and tools, from the ways in which files hold them.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::record::{Record, brief, decoded, plain, refuse_media, same_name, text};

/// Stands for the roles whose content is an assistant's calls.
const CALL: &str = "call";
/// The fields by which OpenAI's files, ms-swift's, axolotl's and verl's leave a turn out of the loss.
pub(crate) const LOSS_FLAGS: [&str; 8] =
    ["weight", "loss", "loss_mask", "loss_scale", "train", "train_detail", "trainable", "training"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    /// Its text: parts are joined, and a tool call may have none.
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

/// Each message, and the same as a template is to see it. `is_padded` says that the file gives every struct all the
/// fields that any has, as Parquet does.
pub(crate) fn messages(prompt: &Value, is_padded: bool) -> Result<Vec<(Message, Value)>> {
    let only_text = |text: String| {
        let message = Message::user(text);
        Ok(vec![(message.clone(), message.for_template())])
    };
    let items = match (prompt, decoded(prompt)?.into_owned()) {
        (Value::String(question), Value::Array(items)) if !items.iter().all(Value::is_object) => {
            return only_text(question.clone());
        }
        (_, Value::Array(items)) => items,
        (_, Value::Object(one)) if Record(&one).has("role")? && Record(&one).has("content")? => vec![one.into()],
        (Value::String(_) | Value::Number(_), _) => {
            ensure!(prompt != "", "it is empty");
            return only_text(text(prompt));
        }
        (other, _) => bail!("it is {}, not text or a list of messages", brief(other)),
    };
    ensure!(!items.is_empty(), "it is empty: there are no messages");
    let is_padded = is_padded && !prompt.is_string();
    let mut messages: Vec<(Message, Value)> = Vec::new();
    for (item, number) in items.iter().zip(1..) {
        let (message, seen) = message(item, is_padded).with_context(|| format!("message {number}"))?;
        let is_call = item["role"].as_str().or(item["from"].as_str()).and_then(standard_role) == Some(CALL);
        match messages.last_mut() {
            // ms-swift gives each call a message, and they are one turn with any text before them.
            Some((_, turn))
                if is_call && turn["role"] == "assistant" && LOSS_FLAGS.iter().all(|it| turn[it] == seen[it]) =>
            {
                let calls = [&*turn, &seen].map(|it| it["tool_calls"].as_array().cloned().unwrap_or_default());
                turn["tool_calls"] = calls.concat().into();
            }
            _ => messages.push((message, seen)),
        }
    }
    Ok(messages)
}

/// A message in JSON, as a template is to see it. Files and the server both read messages through this.
pub fn for_template(item: &Value) -> Result<Value> {
    Ok(message(item, false)?.1)
}

/// Whether a value has a known role and something said, as opposed to JSON that happens to have such a key.
pub(crate) fn is_message(item: &Value) -> bool {
    let has_role = |key: &str| item[key].as_str().is_some_and(|role| standard_role(role).is_some());
    let has_any = |keys: &[&str]| keys.iter().any(|key| item.get(key).is_some());
    (has_role("role") && has_any(&["content", "tool_calls"])) || (has_role("from") && has_any(&["value"]))
}

/// The role that templates know, for each that OpenAI, ShareGPT and ms-swift write.
fn standard_role(role: &str) -> Option<&'static str> {
    const ROLES: [(&str, &[&str]); 5] = [
        ("system", &["system", "developer"]),
        ("user", &["user", "human"]),
        ("assistant", &["assistant", "gpt", "chatgpt", "bing", "bard"]),
        ("tool", &["tool", "observation", "function", "tool_response", "function_response"]),
        (CALL, &["function_call", "tool_call"]),
    ];
    let found = ROLES.iter().find(|(_, names)| names.iter().any(|name| same_name(name, role)));
    found.map(|(standard, _)| *standard)
}

/// Renames ShareGPT's `from` and `value`, and keeps a message's other fields.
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

fn message(item: &Value, is_padded: bool) -> Result<(Message, Value)> {
    let is_padded = is_padded && !item.is_string();
    let fields = match decoded(item)?.into_owned() {
        Value::Object(fields) => from_sharegpt(fields)?,
        other => bail!("it is {}, not a role and content", brief(&other)),
    };
    let record = Record(&fields);
    refuse_media(record)?;
    let role = record.get("role")?.context("it has no `role`")?;
    let role = role.as_str().with_context(|| format!("its `role` is {}, not text", brief(role)))?;
    let mut role = standard_role(role).unwrap_or(role);
    let is_other =
        |(name, value): &(&String, &Value)| !value.is_null() && !same_name(name, "role") && !same_name(name, "content");
    let mut other: Map<_, _> =
        fields.iter().filter(is_other).map(|(name, value)| (name.clone(), plain(value.clone()))).collect();

    let mut given = record.get("content")?;
    if role == CALL {
        role = "assistant";
        other.insert("tool_calls".into(), given.take().cloned().context("it has no `content`")?);
    }
    let calls = other.get("tool_calls").or(other.get("function_call"));
    let calls = calls.map(|calls| tool_calls(calls, is_padded)).transpose().context("`tool_calls`")?;
    let calls = calls.filter(|calls| !calls.is_empty());
    let content = match given {
        Some(text @ Value::String(_)) => text.clone(),
        // As OpenAI's API has it.
        Some(Value::Array(parts)) => parts.iter().map(part).collect::<Result<_>>()?,
        Some(content) => bail!("its `content` is {}, not text", brief(content)),
        None if calls.is_some() => Value::Null,
        None => bail!("it has no `content`"),
    };

    let message = Message { role: role.into(), content: flattened(&content), other };
    let mut seen = Map::from_iter([("role".into(), role.into())]);
    if !content.is_null() || record.has("content")? {
        seen.insert("content".into(), content);
    }
    for (name, value) in &message.other {
        match (&**name, &calls) {
            ("tool_calls" | "function_call", Some(calls)) => seen.insert("tool_calls".into(), calls[..].into()),
            // Templates take the mere field for a call.
            ("tool_calls" | "function_call", None) => None,
            _ if is_padded => seen.insert(name.clone(), without_nulls(value.clone())),
            _ => seen.insert(name.clone(), value.clone()),
        };
    }
    Ok((message, seen.into()))
}

/// One call or a list of them, each in OpenAI's form but with its arguments as an object, which is what templates take.
fn tool_calls(given: &Value, is_padded: bool) -> Result<Vec<Value>> {
    let calls = match decoded(given)?.into_owned() {
        Value::Object(_) if is_padded && !given.is_string() => vec![without_nulls(given.clone())],
        one @ Value::Object(_) => vec![one],
        _ => match objects(given, is_padded)? {
            Value::Array(calls) => calls,
            other => bail!("it is {}, not a list of calls", brief(&other)),
        },
    };
    let standard = |mut call: Value| {
        if let Some(fields) = call.as_object_mut().filter(|fields| !fields.contains_key("function")) {
            let id = fields.shift_remove("id");
            fields.shift_remove("type");
            call = json!({"type": "function", "function": call});
            id.into_iter().for_each(|id| call["id"] = id);
        }
        ensure!(call["function"]["name"].is_string(), "the call {} has no `name`", brief(&call));
        let arguments = &mut call["function"]["arguments"];
        let text = arguments.as_str().map(str::trim);
        if arguments.is_null() || text == Some("") {
            *arguments = json!({});
        } else if let Some(parsed) = text.and_then(|text| serde_json::from_str(text).ok()) {
            *arguments = parsed;
        }
        Ok(call)
    };
    calls.into_iter().map(standard).collect()
}

fn part(part: &Value) -> Result<Value> {
    match part["type"].as_str() {
        Some("text") if part["text"].is_string() => Ok(without_nulls(plain(part.clone()))),
        Some(kind) if kind != "text" => bail!(
            "its `content` has a part of the type `{}`, and rlhf reads text only, not images, videos or sound; remove \
             the row",
            kind.escape_debug()
        ),
        _ => bail!("its `content` holds {}, not a part with a `type` and a `text`", brief(part)),
    }
}

/// A message's content as one text.
pub fn flattened(content: &Value) -> String {
    match content {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        content => content.as_str().unwrap_or_default().into(),
    }
}

/// A row's tools, without other rows' keys. Those outlive Parquet, in JSON that was made from it.
pub(crate) fn tools(tools: &Value, is_padded: bool) -> Result<Value> {
    if tools.as_str().is_some_and(|text| text.trim().is_empty()) {
        return Ok(json!([]));
    }
    Ok(match pruned(objects(&plain(tools.clone()), is_padded)?, &["default", "const"]) {
        Value::Array(tools) => tools.into_iter().map(wrapped).collect(),
        other => other,
    })
}

/// ShareGPT has bare schemas, and templates take each within a `function`.
fn wrapped(mut tool: Value) -> Value {
    let is_bare = tool["name"].is_string() && (tool["type"].is_null() || tool["type"] == "function");
    let Some(fields) = tool.as_object_mut().filter(|_| is_bare) else { return tool };
    fields.shift_remove("type");
    json!({"type": "function", "function": tool})
}

/// A list of objects, of which the whole or each may be JSON in a string. Only what is not can be padded.
fn objects(list: &Value, is_padded: bool) -> Result<Value> {
    let whole = decoded(list)?;
    if let Cow::Borrowed(Value::String(text)) = &whole {
        let start = text.trim_start().strip_prefix('[').map(str::trim_start);
        ensure!(!start.is_some_and(|rest| rest.starts_with('{')), "it is not valid JSON; save it with json.dumps");
    }
    let Value::Array(items) = &*whole else { return Ok(list.clone()) };
    let object = |item: &Value| match item {
        Value::Object(_) if is_padded && !list.is_string() => Ok(without_nulls(item.clone())),
        _ => decoded(item).map(Cow::into_owned),
    };
    items.iter().map(object).collect()
}

pub(crate) fn without_nulls(value: Value) -> Value {
    pruned(value, &[])
}

/// Without the fields that are null, but for those named `kept` and what they hold.
fn pruned(value: Value, kept: &[&str]) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(|item| pruned(item, kept)).collect(),
        Value::Object(fields) => {
            let field = |(name, value): (String, Value)| match value {
                value if kept.contains(&&*name) => Some((name, value)),
                Value::Null => None,
                value => Some((name, pruned(value, kept))),
            };
            fields.into_iter().filter_map(field).collect()
        }
        value => value,
    }
}
