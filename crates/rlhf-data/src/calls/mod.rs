//! Parses the tool calls in a model's turn. Each family of models has its own format, which is a row of
//! [`CALL_FORMATS`].

mod formats;
mod gemma;
mod grammar;
mod python;
mod typed;

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value, json};

use self::formats::{
    after_glm4_name, from_function_tags, from_glm4, from_harmony, from_json, from_key_tags, from_mistral,
};
use self::gemma::from_gemma;
pub use self::grammar::ReplyConstraint;
use self::python::from_python;
use crate::chat::calls_in_content::GRANITE_OPENER;
use crate::chat::reasoning::THINK;

#[derive(Clone, Debug)]
pub struct ToolCall {
    pub name: String,
    pub arguments: Map<String, Value>,
    /// The arguments as JSON text, which keeps every digit of the numbers that the model wrote.
    pub arguments_json: String,
}

impl PartialEq for ToolCall {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.arguments == other.arguments
    }
}

pub struct ToolCallFormat {
    /// The format's name in verl and vLLM.
    pub name: &'static str,
    /// The text that opens a call. If it is empty, the call is the whole turn.
    open: &'static str,
    /// The text that closes a call. If it is empty, the call runs to the next opener or to the end of the turn.
    close: &'static str,
    syntax: CallSyntax,
    /// The special tokens that belong to the format, which must be kept when a turn is decoded.
    markers: &'static [&'static str],
}

const TAGS: &[&str] = &["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"];
const MISTRAL: &[&str] = &["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"];
const HARMONY: &[&str] = &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"];
const LFM2: &[&str] = &["<|tool_call_start|>", "<|tool_call_end|>"];
const OLMO3: &[&str] = &["<function_calls>", "</function_calls>"];
const GEMMA4: &[&str] = &["<|tool_call>", "<tool_call|>", gemma::QUOTE];
const NEMOTRON: &[&str] = &["<TOOLCALL>", "</TOOLCALL>"];
/// Granite 3.1 is told to open its calls with the first of these, and writes the second.
const GRANITE: &[&str] = &[GRANITE_OPENER, "<tool_call>"];
/// GLM-4-0414 writes each call as a turn of its own. The first one's opener is the end of the prompt.
const GLM4: &[&str] = &["<|assistant|>"];

/// How the name and the arguments of a call are written.
#[derive(Clone, Copy, PartialEq)]
enum CallSyntax {
    Hermes,
    Llama3,
    JsonList,
    FunctionTags,
    KeyTags,
    Mistral,
    Harmony,
    Gemma,
    Glm4,
    Python { is_in_list: bool },
}

impl CallSyntax {
    /// Parses the text between the opener and the closer, given the tools' schemas.
    fn parse(self, text: &str, tools: &[Value]) -> Result<Vec<ToolCall>> {
        match self {
            Self::Hermes | Self::Llama3 | Self::JsonList => from_json(text),
            Self::FunctionTags => from_function_tags(text, tools),
            Self::KeyTags => from_key_tags(text, tools),
            Self::Mistral => from_mistral(text),
            Self::Harmony => from_harmony(text),
            Self::Gemma => from_gemma(text),
            Self::Glm4 => from_glm4(text),
            Self::Python { .. } => from_python(text),
        }
    }
}

pub static CALL_FORMATS: [ToolCallFormat; 12] = {
    use CallSyntax::*;
    [
        ToolCallFormat { name: "hermes", open: TAGS[0], close: TAGS[1], syntax: Hermes, markers: TAGS },
        ToolCallFormat { name: "qwen3_coder", open: TAGS[0], close: TAGS[1], syntax: FunctionTags, markers: TAGS },
        ToolCallFormat { name: "glm", open: TAGS[0], close: TAGS[1], syntax: KeyTags, markers: TAGS },
        ToolCallFormat { name: "mistral", open: MISTRAL[0], close: "", syntax: Mistral, markers: MISTRAL },
        ToolCallFormat { name: "gpt-oss", open: "to=functions.", close: "", syntax: Harmony, markers: HARMONY },
        ToolCallFormat {
            name: "lfm2",
            open: LFM2[0],
            close: LFM2[1],
            syntax: Python { is_in_list: true },
            markers: LFM2,
        },
        ToolCallFormat {
            name: "olmo3",
            open: OLMO3[0],
            close: OLMO3[1],
            syntax: Python { is_in_list: false },
            markers: OLMO3,
        },
        ToolCallFormat { name: "llama3_json", open: "", close: "", syntax: Llama3, markers: &[] },
        ToolCallFormat { name: "gemma4", open: GEMMA4[0], close: GEMMA4[1], syntax: Gemma, markers: GEMMA4 },
        ToolCallFormat {
            name: "nemotron_json",
            open: NEMOTRON[0],
            close: NEMOTRON[1],
            syntax: JsonList,
            markers: NEMOTRON,
        },
        ToolCallFormat { name: "granite", open: GRANITE[0], close: "", syntax: JsonList, markers: GRANITE },
        ToolCallFormat { name: "glm4", open: GLM4[0], close: "", syntax: Glm4, markers: GLM4 },
    ]
};

/// An assistant's turn, split into content, reasoning and tool calls.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ParsedTurn {
    /// The turn's text without the calls that were parsed.
    pub content: String,
    /// The reasoning, if the format has a separate channel for it.
    pub reasoning: Option<String>,
    /// Each call, or the reason that it is malformed.
    pub calls: Vec<Result<ToolCall, String>>,
}

/// A stretch of text that starts like a call, and the result of parsing it.
struct CallCandidate {
    bytes: Range<usize>,
    calls: Result<Vec<ToolCall>>,
    /// Whether the turn ends before the call is closed.
    is_unfinished: bool,
}

impl ToolCallFormat {
    pub fn named(name: &str) -> Option<&'static Self> {
        CALL_FORMATS.iter().find(|format| format.name == name)
    }

    /// Every text that opens a call.
    fn openers(&self) -> &[&'static str] {
        if self.open == GRANITE_OPENER { GRANITE } else { std::slice::from_ref(&self.open) }
    }

    pub fn has_marker(&self, token: &str) -> bool {
        self.markers.contains(&token)
    }

    /// Returns whether the format has a separate channel for reasoning. If so, turns must be parsed even without tools.
    pub fn has_channels(&self) -> bool {
        self.syntax == CallSyntax::Harmony
    }

    /// Parses a turn. If the turn `is_truncated` in the middle of a call, that call is treated as text rather than as
    /// an error.
    pub fn parse(&self, text: &str, tools: &[Value], is_truncated: bool) -> ParsedTurn {
        let mut parsed = ParsedTurn::default();
        let mut copied = 0;
        for CallCandidate { bytes, calls, is_unfinished } in self.candidates_after_reasoning(text, tools) {
            parsed.content += &text[copied..if calls.is_ok() { bytes.start } else { bytes.end }];
            copied = bytes.end;
            match calls {
                Ok(calls) => parsed.calls.extend(calls.into_iter().map(Ok)),
                Err(_) if is_truncated && is_unfinished => {}
                Err(error) => parsed.calls.push(Err(format!("{error:#}"))),
            }
        }
        parsed.content += &text[copied..];
        if self.has_channels() && text.contains("<|message|>") {
            (parsed.reasoning, parsed.content) = split_harmony_channels(text);
        } else if parsed.calls.iter().any(Result::is_ok) {
            parsed.content.truncate(parsed.content.trim_end().len());
        }
        parsed
    }

    /// Finds the calls after the reasoning, because a model may write about a call there without making it. A closing
    /// tag inside a call's arguments does not end the reasoning.
    fn candidates_after_reasoning(&self, text: &str, tools: &[Value]) -> Vec<CallCandidate> {
        let mut start = 0;
        loop {
            let candidates = self.candidates(text, start, tools);
            let is_in_call =
                |at: &usize| candidates.iter().any(|candidate| candidate.calls.is_ok() && candidate.bytes.contains(at));
            let mut ends = text[start..].match_indices(THINK.close).map(|(at, _)| start + at);
            match ends.find(|at| !is_in_call(at)) {
                Some(end) => start = end + THINK.close.len(),
                None => return candidates,
            }
        }
    }

    fn candidates(&self, text: &str, mut from: usize, tools: &[Value]) -> Vec<CallCandidate> {
        let mut candidates = Vec::new();
        while let Some(start) = self.find_start(text, from) {
            let candidate = self.candidate(text, start, tools);
            from = candidate.bytes.end;
            candidates.push(candidate);
        }
        candidates
    }

    /// Parses the call at `start`. An argument may contain the closing marker, so each occurrence of it is tried in
    /// turn. If none gives a valid call, the first one's error is returned.
    fn candidate(&self, text: &str, start: usize, tools: &[Value]) -> CallCandidate {
        let opener = self.openers().iter().find(|opener| text[start..].starts_with(**opener));
        let inside = start + opener.map_or(0, |opener| opener.len());
        let terminator = if self.close.is_empty() { self.open } else { self.close };
        let ends =
            text[inside..].match_indices(terminator).take_while(|_| !terminator.is_empty()).map(|(at, _)| inside + at);
        let mut first = None;
        for end in ends.chain(self.close.is_empty().then_some(text.len())) {
            let calls = self.syntax.parse(text[inside..end].trim(), tools);
            let candidate =
                CallCandidate { bytes: start..end + self.close.len(), calls, is_unfinished: end == text.len() };
            if candidate.calls.is_ok() {
                return candidate;
            }
            first.get_or_insert(candidate);
        }
        first.unwrap_or_else(|| CallCandidate {
            bytes: start..text.len(),
            calls: Err(anyhow!("it does not end with {}", self.close)),
            is_unfinished: true,
        })
    }

    /// Finds the next call, from the start of the turn or from the end of its reasoning or of a call.
    fn find_start(&self, text: &str, from: usize) -> Option<usize> {
        let rest = &text[from..];
        if self.syntax == CallSyntax::Glm4 {
            let is_call = |text: &str| after_glm4_name(text).is_some_and(|arguments| !arguments.is_empty());
            // A turn of text starts with a line break, but one also follows the reasoning.
            let first = if from == 0 { rest } else { rest.trim_start() };
            if is_call(first) {
                return Some(text.len() - first.len());
            }
            let mut openers = rest.match_indices(self.open).map(|(at, _)| from + at);
            return openers.find(|at| is_call(&text[at + self.open.len()..]));
        }
        if !self.open.is_empty() {
            return self.openers().iter().filter_map(|opener| rest.find(opener)).min().map(|at| from + at);
        }
        let has = |key: &str| rest.contains(&format!("\"{key}\""));
        (rest.trim_start().starts_with('{') && has("name") && (has("parameters") || has("arguments"))).then_some(from)
    }

    /// Returns the reasoning of an unfinished turn, if the format has a channel for it.
    pub fn reasoning_so_far(&self, text: &str) -> Option<String> {
        self.has_channels().then(|| split_harmony_channels(text).0).flatten()
    }

    /// Returns the part of an unfinished turn that is certain to be content, whatever follows, and so can be streamed.
    pub fn streamable_content<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.has_channels() {
            let (_, content) = split_harmony_channels(text);
            return content.into();
        }
        // A call without an opener can start the turn, or follow its reasoning.
        let before_untagged_call = match self.syntax {
            CallSyntax::Llama3 if text.trim_start().starts_with('{') => "",
            CallSyntax::Glm4 if after_glm4_name(text).is_some() => "",
            CallSyntax::Llama3 | CallSyntax::Glm4 => before_marker(text, THINK.close),
            _ => text,
        };
        let before_openers = self.openers().iter().map(|opener| before_marker(before_untagged_call, opener));
        before_openers.min().unwrap_or_default().trim_end().into()
    }
}

/// Returns the text before `marker`. If the text only ends with a prefix of the marker, that prefix is removed.
pub fn before_marker<'a>(text: &'a str, marker: &str) -> &'a str {
    if !marker.is_empty()
        && let Some(at) = text.find(marker)
    {
        return &text[..at];
    }
    for at in text.len().saturating_sub(marker.len())..text.len() {
        if text.get(at..).is_some_and(|suffix| marker.starts_with(suffix)) {
            return &text[..at];
        }
    }
    text
}

impl ToolCall {
    /// Creates a call. `arguments` is JSON: an object, or a string that contains one.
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

    /// Creates a call from each argument's name and its value as JSON text.
    fn from_pairs(name: &str, pairs: &[(&str, String)]) -> Result<Self> {
        let fields = Vec::from_iter(pairs.iter().map(|(key, value)| format!("{}: {value}", json!(key))));
        Self::new(name, &format!("{{{}}}", fields.join(", ")))
    }

    /// Converts the call to the form that a chat template takes.
    pub fn to_json(&self, id: &str) -> Value {
        json!({"id": id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}})
    }
}

/// Splits a turn in gpt-oss's Harmony format into its reasoning and its content. Tool calls are skipped.
fn split_harmony_channels(text: &str) -> (Option<String>, String) {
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
