//! Tool calls, as each family of models writes them. One parser serves all, from a table.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub name: String,
    pub arguments: Map<String, Value>,
}

pub struct CallFormat {
    /// As verl and vLLM call it.
    pub name: &'static str,
    /// What a call stands between. With no opener it is the whole turn, and with no closer it runs to the next.
    open: &'static str,
    close: &'static str,
    /// From what stands there, and the tools' schemas.
    read: fn(&str, &[Value]) -> Result<Vec<Call>>,
    /// The special tokens that are part of it, and so must be decoded.
    markers: &'static [&'static str],
}

const TAGS: &[&str] = &["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"];
const MISTRAL: &[&str] = &["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"];
const HARMONY: &[&str] = &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"];

pub static CALL_FORMATS: [CallFormat; 6] = [
    CallFormat { name: "hermes", open: TAGS[0], close: TAGS[1], read: from_json, markers: TAGS },
    CallFormat { name: "qwen3_coder", open: TAGS[0], close: TAGS[1], read: from_function_tags, markers: TAGS },
    CallFormat { name: "glm", open: TAGS[0], close: TAGS[1], read: from_key_tags, markers: TAGS },
    CallFormat { name: "mistral", open: MISTRAL[0], close: "", read: from_mistral, markers: MISTRAL },
    CallFormat { name: "gpt-oss", open: "to=functions.", close: "", read: from_harmony, markers: HARMONY },
    CallFormat { name: "llama3_json", open: "", close: "", read: from_json, markers: &[] },
];

/// An assistant's turn.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Parsed {
    /// All but the calls that could be read.
    pub content: String,
    /// Only where the format keeps it apart.
    pub reasoning: Option<String>,
    /// Each call, or what is wrong with it.
    pub calls: Vec<Result<Call, String>>,
}

impl CallFormat {
    pub fn named(name: &str) -> Option<&'static Self> {
        CALL_FORMATS.iter().find(|format| format.name == name)
    }

    pub fn has_marker(&self, token: &str) -> bool {
        self.markers.contains(&token)
    }

    /// A call that a turn was cut off in (`is_cut`) is only text.
    pub fn parse(&self, text: &str, tools: &[Value], is_cut: bool) -> Parsed {
        // A model may muse about a call without making it.
        let (thoughts, mut rest) = text.split_at(text.rfind("</think>").map_or(0, |at| at + "</think>".len()));
        let mut parsed = Parsed { content: thoughts.into(), ..Parsed::default() };
        while let Some(start) = self.start(rest) {
            let after = &rest[start + self.open.len()..];
            let ender = if self.close.is_empty() { self.open } else { self.close };
            let end = after.find(ender).filter(|_| !ender.is_empty());
            let read = match end {
                None if !self.close.is_empty() => Err(anyhow::anyhow!("it does not end with {}", self.close)),
                _ => (self.read)(after[..end.unwrap_or(after.len())].trim(), tools),
            };
            let next = rest.len() - after.len() + end.map_or(after.len(), |end| end + self.close.len());
            parsed.content += &rest[..if read.is_ok() { start } else { next }];
            match read {
                Ok(calls) => parsed.calls.extend(calls.into_iter().map(Ok)),
                Err(_) if is_cut && end.is_none() => {}
                Err(error) => parsed.calls.push(Err(format!("{error:#}"))),
            }
            rest = &rest[next..];
        }
        parsed.content += rest;
        if self.markers == HARMONY {
            (parsed.reasoning, parsed.content) = channels(text);
        } else if parsed.calls.iter().any(Result::is_ok) {
            parsed.content.truncate(parsed.content.trim_end().len());
        }
        parsed
    }

    fn start(&self, text: &str) -> Option<usize> {
        if !self.open.is_empty() {
            return text.find(self.open);
        }
        let has = |key: &str| text.contains(&format!("\"{key}\""));
        (text.trim_start().starts_with('{') && has("name") && (has("parameters") || has("arguments"))).then_some(0)
    }

    /// The start of an unfinished turn that is content however it goes on.
    pub fn settled<'a>(&self, text: &'a str) -> &'a str {
        let may_be_bare = self.open.is_empty() && (text.trim_start().starts_with('{') || text.contains("<think>"));
        if may_be_bare || self.markers == HARMONY { "" } else { before_any(text, self.open).trim_end() }
    }
}

/// The text before `marker`, or before a start of it that the text ends with.
pub fn before_any<'a>(text: &'a str, marker: &str) -> &'a str {
    let begun = || {
        (text.len().saturating_sub(marker.len())..text.len())
            .find(|&at| text.get(at..).is_some_and(|end| marker.starts_with(end)))
    };
    &text[..text.find(marker).filter(|_| !marker.is_empty()).or_else(begun).unwrap_or(text.len())]
}

impl Call {
    fn new(name: &str, arguments: Value) -> Result<Self> {
        let name = name.trim();
        ensure!(!name.is_empty() && !name.contains([' ', '\n', '<', '{']), "it does not start with a function's name");
        let arguments = match arguments {
            Value::Null => json!({}),
            Value::String(text) => serde_json::from_str(&text).context("its arguments are not valid JSON")?,
            other => other,
        };
        let Value::Object(arguments) = arguments else { bail!("its arguments are not an object") };
        Ok(Self { name: name.into(), arguments })
    }

    /// As a chat template takes it.
    pub fn to_json(&self, id: &str) -> Value {
        json!({"id": id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}})
    }
}

fn from_json(text: &str, _: &[Value]) -> Result<Vec<Call>> {
    let call = |call: &Value| {
        let arguments = call.get("arguments").or(call.get("parameters")).cloned().unwrap_or_default();
        Call::new(call["name"].as_str().context("it has no `name`")?, arguments)
    };
    match serde_json::from_str(text).context("it is not valid JSON")? {
        Value::Array(calls) if !calls.is_empty() => calls.iter().map(call).collect(),
        one => Ok(vec![call(&one)?]),
    }
}

/// `<function=NAME><parameter=KEY>VALUE</parameter></function>`
fn from_function_tags(text: &str, tools: &[Value]) -> Result<Vec<Call>> {
    let inside = text.strip_prefix("<function=").and_then(|text| text.strip_suffix("</function>")?.split_once('>'));
    let (name, rest) = inside.context("it is not of the form <function=NAME>…</function>")?;
    let pair = |text: &'_ str| {
        let (key, value) = text.trim_end().strip_suffix("</parameter>")?.split_once('>')?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        Some(typed(name, key, value.strip_suffix('\n').unwrap_or(value), tools))
    };
    let arguments: Option<_> = rest.split("<parameter=").skip(1).map(pair).collect();
    Ok(vec![Call::new(name, arguments.context("a parameter is not of the form <parameter=KEY>…</parameter>")?)?])
}

/// `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`
fn from_key_tags(text: &str, tools: &[Value]) -> Result<Vec<Call>> {
    let mut parts = text.split("<arg_key>");
    let name = parts.next().unwrap_or_default().trim();
    let pair = |text: &'_ str| {
        let (key, value) = text.split_once("</arg_key>")?;
        Some(typed(name, key, value.trim().strip_prefix("<arg_value>")?.strip_suffix("</arg_value>")?, tools))
    };
    let arguments: Option<_> = parts.map(pair).collect();
    Ok(vec![Call::new(name, arguments.context("an argument lacks its <arg_key> or <arg_value> tags")?)?])
}

/// Between tags, only the schema tells the number 1 from the text `1`.
fn typed(name: &str, key: &str, text: &str, tools: &[Value]) -> (String, Value) {
    let mut functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool));
    let schema = functions.find(|it| it["name"] == name).map(|it| &it["parameters"]["properties"][key]);
    let value = match text.trim() {
        _ if schema.is_none_or(|schema| schema.is_null() || schema["type"] == "string") => text.into(),
        "True" => true.into(),
        "False" => false.into(),
        "None" => Value::Null,
        other => serde_json::from_str(other).unwrap_or_else(|_| text.into()),
    };
    (key.into(), value)
}

/// `NAME[ARGS]{…}`, or in older models a list in JSON.
fn from_mistral(text: &str, tools: &[Value]) -> Result<Vec<Call>> {
    let Some((name, arguments)) = text.split_once("[ARGS]") else { return from_json(text, tools) };
    Ok(vec![Call::new(name.split("[CALL_ID]").next().unwrap_or(name), arguments.into())?])
}

/// `NAME`, the rest of the message's header, and `<|message|>{…}`.
fn from_harmony(text: &str, _: &[Value]) -> Result<Vec<Call>> {
    let (header, arguments) = text.split_once("<|message|>").context("it has no <|message|>")?;
    let (name, arguments) = (header.split([' ', '<']).next(), arguments.split("<|end|>").next());
    Ok(vec![Call::new(name.unwrap_or_default(), arguments.unwrap_or_default().into())?])
}

/// Harmony's reasoning, and what it says to the user.
fn channels(text: &str) -> (Option<String>, String) {
    let (mut reasoning, mut content) = (None::<String>, String::new());
    for (header, body) in text.split("<|end|>").filter_map(|message| message.split_once("<|message|>")) {
        match header {
            _ if header.contains("to=") => {}
            _ if header.contains("analysis") => *reasoning.get_or_insert_default() += body,
            _ => content += body,
        }
    }
    (reasoning, content)
}
