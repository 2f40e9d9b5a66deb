//! A prompt's messages and tools, from the ways in which files hold them.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::record::{Record, brief, decoded, plain, refuse_media, same_name, text};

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
    let message = |(item, number)| message(item, is_padded).with_context(|| format!("message {number}"));
    items.iter().zip(1..).map(message).collect()
}

/// A message in JSON, as a template is to see it.
pub fn for_template(item: &Value) -> Result<Value> {
    Ok(message(item, false)?.1)
}

fn message(item: &Value, is_padded: bool) -> Result<(Message, Value)> {
    let (is_padded, item) = (is_padded && !item.is_string(), decoded(item)?);
    let Value::Object(fields) = &*item else { bail!("it is {}, not a role and content", brief(&item)) };
    let record = Record(fields);
    refuse_media(record)?;
    let role = record.get("role")?.context("it has no `role`")?;
    let role = role.as_str().with_context(|| format!("its `role` is {}, not text", brief(role)))?;
    // A template would write `User` as it stands, or leave the message out.
    let known = ["system", "user", "assistant", "tool"].into_iter().find(|known| same_name(known, role));
    let is_other =
        |(name, value): &(&String, &Value)| !value.is_null() && !same_name(name, "role") && !same_name(name, "content");
    let other: Map<_, _> =
        fields.iter().filter(is_other).map(|(name, value)| (name.clone(), plain(value.clone()))).collect();

    let content = match record.get("content")? {
        Some(text @ Value::String(_)) => text.clone(),
        // As OpenAI's API has it.
        Some(Value::Array(parts)) => parts.iter().map(part).collect::<Result<_>>()?,
        Some(content) => bail!("its `content` is {}, not text", brief(content)),
        None if other.contains_key("tool_calls") || other.contains_key("function_call") => Value::Null,
        None => bail!("it has no `content`"),
    };
    let message = Message { role: known.unwrap_or(role).into(), content: flattened(&content), other };
    let mut seen = Map::from_iter([("role".into(), message.role.clone().into())]);
    seen.extend(record.has("content")?.then(|| ("content".into(), content)));
    for (name, value) in &message.other {
        let value = match &**name {
            "tool_calls" => objects(value, is_padded).context("`tool_calls`")?,
            _ if is_padded => without_nulls(value.clone()),
            _ => value.clone(),
        };
        seen.insert(name.clone(), value);
    }
    Ok((message, seen.into()))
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
    objects(&plain(tools.clone()), is_padded).map(|tools| pruned(tools, &["default", "const"]))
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

fn without_nulls(value: Value) -> Value {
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
