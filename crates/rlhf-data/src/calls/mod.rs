//! Tool calls, as each family of models writes them. One parser serves all, from a table.

mod formats;
mod python;
mod typed;

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value, json};

use self::formats::{from_function_tags, from_harmony, from_json, from_key_tags, from_mistral};
use self::python::from_python;
use crate::reasoning;

#[derive(Clone, Debug)]
pub struct Call {
    pub name: String,
    pub arguments: Map<String, Value>,
    /// The same as JSON text, in which a number has all the digits that the model wrote.
    pub arguments_json: String,
}

impl PartialEq for Call {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.arguments == other.arguments
    }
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
const LFM2: &[&str] = &["<|tool_call_start|>", "<|tool_call_end|>"];
const OLMO3: &[&str] = &["<function_calls>", "</function_calls>"];

pub static CALL_FORMATS: [CallFormat; 8] = [
    CallFormat { name: "hermes", open: TAGS[0], close: TAGS[1], read: from_json, markers: TAGS },
    CallFormat { name: "qwen3_coder", open: TAGS[0], close: TAGS[1], read: from_function_tags, markers: TAGS },
    CallFormat { name: "glm", open: TAGS[0], close: TAGS[1], read: from_key_tags, markers: TAGS },
    CallFormat { name: "mistral", open: MISTRAL[0], close: "", read: from_mistral, markers: MISTRAL },
    CallFormat { name: "gpt-oss", open: "to=functions.", close: "", read: from_harmony, markers: HARMONY },
    CallFormat { name: "lfm2", open: LFM2[0], close: LFM2[1], read: from_python, markers: LFM2 },
    CallFormat { name: "olmo3", open: OLMO3[0], close: OLMO3[1], read: from_python, markers: OLMO3 },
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

/// What starts as a call, and what reading it gave.
struct Attempt {
    bytes: Range<usize>,
    calls: Result<Vec<Call>>,
    /// Whether the turn ends within it.
    is_open: bool,
}

impl CallFormat {
    pub fn named(name: &str) -> Option<&'static Self> {
        CALL_FORMATS.iter().find(|format| format.name == name)
    }

    pub fn has_marker(&self, token: &str) -> bool {
        self.markers.contains(&token)
    }

    /// Whether it keeps reasoning apart from the answer, and so must be read even where there are no tools.
    pub fn has_channels(&self) -> bool {
        self.markers == HARMONY
    }

    /// A call that a turn was cut off in (`is_cut`) is only text.
    pub fn parse(&self, text: &str, tools: &[Value], is_cut: bool) -> Parsed {
        let mut parsed = Parsed::default();
        let mut copied = 0;
        for Attempt { bytes, calls, is_open } in self.attempts_after_reasoning(text, tools) {
            parsed.content += &text[copied..if calls.is_ok() { bytes.start } else { bytes.end }];
            copied = bytes.end;
            match calls {
                Ok(calls) => parsed.calls.extend(calls.into_iter().map(Ok)),
                Err(_) if is_cut && is_open => {}
                Err(error) => parsed.calls.push(Err(format!("{error:#}"))),
            }
        }
        parsed.content += &text[copied..];
        if self.has_channels() && text.contains("<|message|>") {
            (parsed.reasoning, parsed.content) = channels(text);
        } else if parsed.calls.iter().any(Result::is_ok) {
            parsed.content.truncate(parsed.content.trim_end().len());
        }
        parsed
    }

    /// A model may muse about a call without making it. A tag within a call's arguments ends no reasoning.
    fn attempts_after_reasoning(&self, text: &str, tools: &[Value]) -> Vec<Attempt> {
        let mut start = 0;
        loop {
            let attempts = self.attempts(text, start, tools);
            let is_in_call = |at: &usize| attempts.iter().any(|it| it.calls.is_ok() && it.bytes.contains(at));
            let mut ends = text[start..].match_indices(reasoning::CLOSE).map(|(at, _)| start + at);
            match ends.find(|at| !is_in_call(at)) {
                Some(end) => start = end + reasoning::CLOSE.len(),
                None => return attempts,
            }
        }
    }

    fn attempts(&self, text: &str, mut from: usize, tools: &[Value]) -> Vec<Attempt> {
        let mut attempts = Vec::new();
        while let Some(start) = self.start(&text[from..]) {
            let attempt = self.attempt(text, from + start, tools);
            from = attempt.bytes.end;
            attempts.push(attempt);
        }
        attempts
    }

    /// An argument may hold the very marker that ends a call, so each is tried in turn. If none serves, it is the
    /// first.
    fn attempt(&self, text: &str, start: usize, tools: &[Value]) -> Attempt {
        let inside = start + self.open.len();
        let ender = if self.close.is_empty() { self.open } else { self.close };
        let ends = text[inside..].match_indices(ender).take_while(|_| !ender.is_empty()).map(|(at, _)| inside + at);
        let mut first = None;
        for end in ends.chain(self.close.is_empty().then_some(text.len())) {
            let calls = (self.read)(text[inside..end].trim(), tools);
            let attempt = Attempt { bytes: start..end + self.close.len(), calls, is_open: end == text.len() };
            if attempt.calls.is_ok() {
                return attempt;
            }
            first.get_or_insert(attempt);
        }
        first.unwrap_or_else(|| Attempt {
            bytes: start..text.len(),
            calls: Err(anyhow!("it does not end with {}", self.close)),
            is_open: true,
        })
    }

    fn start(&self, text: &str) -> Option<usize> {
        if !self.open.is_empty() {
            return text.find(self.open);
        }
        let has = |key: &str| text.contains(&format!("\"{key}\""));
        (text.trim_start().starts_with('{') && has("name") && (has("parameters") || has("arguments"))).then_some(0)
    }

    /// The start of an unfinished turn that is content however it goes on.
    pub fn settled<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let may_be_bare = self.open.is_empty() && (text.trim_start().starts_with('{') || text.contains("<think>"));
        match self.has_channels() {
            true => channels(text).1.into(),
            false if may_be_bare => "".into(),
            false => before_any(text, self.open).trim_end().into(),
        }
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
    /// `arguments` is JSON: an object, or a string that holds one.
    pub fn new(name: &str, arguments: &str) -> Result<Self> {
        let name = name.trim();
        ensure!(!name.is_empty() && !name.contains([' ', '\n', '<', '{']), "it does not start with a function's name");
        match serde_json::from_str(arguments).context("its arguments are not valid JSON")? {
            Value::Null => Self::new(name, "{}"),
            Value::String(inner) => Self::new(name, &inner),
            Value::Object(fields) => {
                Ok(Self { name: name.into(), arguments: fields, arguments_json: arguments.trim().into() })
            }
            _ => bail!("its arguments are not an object"),
        }
    }

    /// From each argument's name, and its value as JSON.
    fn of_pairs(name: &str, pairs: &[(&str, String)]) -> Result<Self> {
        let fields = Vec::from_iter(pairs.iter().map(|(key, value)| format!("{}: {value}", json!(key))));
        Self::new(name, &format!("{{{}}}", fields.join(", ")))
    }

    /// As a chat template takes it.
    pub fn to_json(&self, id: &str) -> Value {
        json!({"id": id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}})
    }
}

/// Harmony's reasoning, and what it says to the user.
fn channels(text: &str) -> (Option<String>, String) {
    let mut reasoning: Option<String> = None;
    let mut content = String::new();
    for (header, body) in text.split("<|end|>").filter_map(|message| message.split_once("<|message|>")) {
        match header {
            _ if header.contains("to=") => {}
            _ if header.contains("analysis") => *reasoning.get_or_insert_default() += body,
            _ => content += body,
        }
    }
    (reasoning, content)
}
