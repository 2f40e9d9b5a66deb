//! Parses the text between a tool call's markers, for the formats that use JSON or XML-like tags.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::ToolCall;
use super::typed::typed_json;

#[derive(Deserialize)]
struct JsonCall<'a> {
    name: Option<String>,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
    parameters: Option<&'a RawValue>,
}

/// Parses `{"name": …, "arguments": …}`, or a list of such objects.
pub fn from_json(text: &str) -> Result<Vec<ToolCall>> {
    let whole: &RawValue = serde_json::from_str(text).context("it is not valid JSON")?;
    let items = serde_json::from_str::<Vec<&RawValue>>(text).ok().filter(|items| !items.is_empty());
    let call = |item: &RawValue| {
        let call = serde_json::from_str::<JsonCall>(item.get()).ok().filter(|_| item.get().starts_with('{'));
        let JsonCall { name, arguments, parameters } = call.context("it has no `name`")?;
        ToolCall::new(&name.context("it has no `name`")?, arguments.or(parameters).map_or("{}", RawValue::get))
    };
    items.unwrap_or(vec![whole]).into_iter().map(call).collect()
}

/// Parses `<function=NAME><parameter=KEY>VALUE</parameter></function>`.
pub fn from_function_tags(text: &str, tools: &[Value]) -> Result<Vec<ToolCall>> {
    let inside = text.strip_prefix("<function=").and_then(|text| text.strip_suffix("</function>")?.split_once('>'));
    let (name, rest) = inside.context("it is not of the form <function=NAME>…</function>")?;
    let malformed = "a parameter is not of the form <parameter=KEY>…</parameter>";
    let mut pairs = Vec::new();
    for element in elements(rest, "<parameter=", "</parameter>").context(malformed)? {
        let (key, value) = element.split_once('>').context(malformed)?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        pairs.push((key, typed_json(name, key, value.strip_suffix('\n').unwrap_or(value), tools)));
    }
    Ok(vec![ToolCall::from_pairs(name, &pairs)?])
}

/// Parses `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`.
pub fn from_key_tags(text: &str, tools: &[Value]) -> Result<Vec<ToolCall>> {
    let (name, rest) = text.split_at(text.find("<arg_key>").unwrap_or(text.len()));
    let malformed = "an argument lacks its <arg_key> or <arg_value> tags";
    let mut pairs = Vec::new();
    for element in elements(rest, "<arg_key>", "</arg_value>").context(malformed)? {
        let (key, value) = element.split_once("</arg_key>").context(malformed)?;
        let value = value.trim_start().strip_prefix("<arg_value>").context(malformed)?;
        pairs.push((key, typed_json(name.trim(), key, value, tools)));
    }
    Ok(vec![ToolCall::from_pairs(name, &pairs)?])
}

/// Returns the contents of consecutive elements. Values are not escaped, so a closing tag counts only if the next
/// element or the end of the text follows it.
fn elements<'a>(text: &'a str, open: &str, close: &str) -> Option<Vec<&'a str>> {
    let mut rest = text.trim();
    let mut found = Vec::new();
    while !rest.is_empty() {
        let inside = rest.strip_prefix(open)?;
        let after = |end: usize| inside[end + close.len()..].trim_start();
        let mut ends = inside.match_indices(close).map(|(end, _)| end);
        let end = ends.find(|&end| after(end).is_empty() || after(end).starts_with(open))?;
        found.push(&inside[..end]);
        rest = after(end);
    }
    Some(found)
}

/// Parses `NAME[ARGS]{…}`, or the JSON list that older Mistral models write.
pub fn from_mistral(text: &str) -> Result<Vec<ToolCall>> {
    match text.split_once("[ARGS]").filter(|_| !text.starts_with(['[', '{'])) {
        Some((name, arguments)) => Ok(vec![ToolCall::new(name.split("[CALL_ID]").next().unwrap_or(name), arguments)?]),
        None => from_json(text),
    }
}

/// Parses `NAME`, a line break and `{…}`.
pub fn from_glm4(text: &str) -> Result<Vec<ToolCall>> {
    let (name, arguments) = text.split_once('\n').context("it has no arguments after its name")?;
    Ok(vec![ToolCall::new(name, arguments)?])
}

/// Returns what follows the function's name and its line break, if the text starts like one of GLM-4's calls. It is
/// empty if the text ends before that is known.
pub fn after_glm4_name(text: &str) -> Option<&str> {
    let (name, rest) = text.split_once('\n').unwrap_or((text, ""));
    let name = name.trim_end();
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
    is_name.then_some(rest.trim_start()).filter(|rest| rest.is_empty() || rest.starts_with('{'))
}

/// Parses `NAME`, the rest of a Harmony header, and `<|message|>{…}`. More messages may follow the call's `<|end|>`.
pub fn from_harmony(text: &str) -> Result<Vec<ToolCall>> {
    let (header, body) = text.split_once("<|message|>").context("it has no <|message|>")?;
    let name = header.split([' ', '<']).next().unwrap_or_default();
    for (end, _) in body.match_indices("<|end|>") {
        if let Ok(call) = ToolCall::new(name, &body[..end]) {
            return Ok(vec![call]);
        }
    }
    Ok(vec![ToolCall::new(name, body)?])
}
