//! Writes the grammar of a reply with structured output, strict tools or a forced tool call. Each call format's grammar
//! allows only what its parser reads.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{CallSyntax, ToolCallFormat};
use crate::Tokenizer;
use crate::chat::reasoning::{CLOSE_TAG, OPEN_TAG, ReasoningStart};
use crate::grammar::lark::{ANY_TEXT, LarkWriter, OPTIONAL_NEWLINE, Schema, one_of, quoted};

/// What a reply must look like.
pub struct ReplyConstraint<'a> {
    /// The JSON schema of the reply's content. `None` allows any text.
    pub content_schema: Option<&'a Value>,
    pub format: Option<&'static ToolCallFormat>,
    /// The tools that may be called, in OpenAI's form.
    pub tools: Vec<&'a Value>,
    pub requires_call: bool,
    pub allows_parallel_calls: bool,
    pub reasoning: ReasoningStart,
}

impl ReplyConstraint<'_> {
    pub fn grammar(&self, tokenizer: &Tokenizer) -> Result<String> {
        let mut lark = LarkWriter::new(tokenizer);
        let content = match self.content_schema {
            Some(schema) => Some(lark.json(Schema { value: &closed(schema), root: schema, is_strict: true })?),
            None => None,
        };
        let call = match self.format.filter(|_| !self.tools.is_empty()) {
            Some(format) => Some((format, self.any_call(&mut lark, format)?)),
            None => None,
        };
        let start = if self.format.is_some_and(ToolCallFormat::has_channels) {
            self.harmony_reply(&lark, content, call.map(|(_, call)| call))
        } else {
            self.reply(&mut lark, content, call)
        };
        Ok(lark.finish(&start))
    }

    /// Returns the rule for what stands between the format's markers, in a call of any of the tools.
    fn any_call(&self, lark: &mut LarkWriter, format: &ToolCallFormat) -> Result<String> {
        let mut calls = Vec::new();
        for tool in &self.tools {
            let function = &tool["function"];
            let name = function["name"].as_str().unwrap_or_default();
            let mut parameters =
                closed(function.get("parameters").filter(|given| !given.is_null()).unwrap_or(&json!({})));
            if parameters.is_object() && parameters["type"].is_null() {
                parameters["type"] = "object".into();
            }
            let schema = Schema { value: &parameters, root: &parameters, is_strict: function["strict"] == true };
            calls.push(call_body(lark, format, name, schema).with_context(|| format!("the tool `{name}`"))?);
        }
        Ok(lark.rule(&one_of(&calls)))
    }

    fn reply(&self, lark: &mut LarkWriter, content: Option<String>, call: Option<(&ToolCallFormat, String)>) -> String {
        let mut alternatives = Vec::new();
        if let Some((format, call)) = call {
            let open = lark.marker(format.open);
            let mut after_open = format!("{call} {}", lark.marker(format.close));
            if self.allows_parallel_calls && !format.open.is_empty() {
                after_open = format!("{after_open} ({OPTIONAL_NEWLINE} {open} {after_open})*");
            }
            if content.is_none() && !self.requires_call {
                return text_or_calls(lark, format, &after_open);
            }
            alternatives.push(format!("{open} {after_open}"));
        }
        alternatives.extend(content.filter(|_| !self.requires_call));
        format!("{} {}", self.tagged_reasoning(lark), one_of(&alternatives))
    }

    fn tagged_reasoning(&self, lark: &mut LarkWriter) -> String {
        let mut rest = || format!(r#"{} ("\n" | "\n\n")?"#, lark.text_until(ANY_TEXT, CLOSE_TAG));
        match self.reasoning {
            ReasoningStart::Never => String::new(),
            ReasoningStart::InPrompt => rest(),
            ReasoningStart::Optional => {
                let rest = rest();
                format!("({} {rest})?", lark.marker(OPEN_TAG))
            }
        }
    }

    /// A Harmony reply is an optional message in the analysis channel, and then a call or the final message.
    fn harmony_reply(&self, lark: &LarkWriter, content: Option<String>, call: Option<String>) -> String {
        let [start, channel, message, end] =
            ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"].map(|marker| lark.marker(marker));
        let mut alternatives = Vec::from_iter(call);
        if !self.requires_call {
            alternatives.push(format!(r#"{channel} "final" {message} {}"#, content.as_deref().unwrap_or(ANY_TEXT)));
        }
        format!(r#"({channel} "analysis" {message} {ANY_TEXT} {end} {start} "assistant")? {}"#, one_of(&alternatives))
    }
}

/// Allows any text, unless it opens a call.
fn text_or_calls(lark: &mut LarkWriter, format: &ToolCallFormat, after_open: &str) -> String {
    if format.open.is_empty() {
        return format!(r"(/\s*[^{{\s](?s:.*)/ | {after_open})");
    }
    let text = lark.text_without(format.open);
    format!("({text} | {} {after_open})", lark.text_until(&text, format.open))
}

/// Forbids properties that an object's schema does not list, unless it says otherwise. JSON Schema allows them by
/// default, but no caller reads them.
fn closed(schema: &Value) -> Value {
    let mut schema = schema.clone();
    let opens = ["additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"];
    if let Some(properties) = schema["properties"].as_object()
        && opens.iter().all(|keyword| schema[keyword].is_null())
        && required_names(&schema).all(|name| properties.contains_key(name))
    {
        schema["additionalProperties"] = false.into();
    }
    schema
}

fn required_names(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn call_body(lark: &mut LarkWriter, format: &ToolCallFormat, name: &str, schema: Schema) -> Result<String> {
    let json_call = |lark: &mut LarkWriter, key: &str| {
        let start = quoted(&format!(r#"{{"name": {}, "{key}": "#, json!(name)));
        anyhow::Ok(format!(r#"{start} {} "}}""#, lark.json(schema)?))
    };
    Ok(match format.syntax {
        CallSyntax::Hermes => format!("{OPTIONAL_NEWLINE} {} {OPTIONAL_NEWLINE}", json_call(lark, "arguments")?),
        CallSyntax::Llama3 => json_call(lark, "parameters")?,
        CallSyntax::Mistral if lark.has_token("[ARGS]") => {
            format!("{} {} {}", quoted(name), lark.marker("[ARGS]"), lark.json(schema)?)
        }
        CallSyntax::Mistral => format!(r#"" "? "[" {} "]""#, json_call(lark, "arguments")?),
        CallSyntax::Harmony => {
            let [channel, constrain, message] =
                ["<|channel|>", "<|constrain|>", "<|message|>"].map(|marker| lark.marker(marker));
            let recipient = quoted(&format!(" to=functions.{name}"));
            // The model names the recipient after the channel, and its chat template before it.
            let as_sampled = format!(r#"{channel} "commentary" {recipient} " " {constrain}? "json""#);
            let as_rendered = format!(r#"{recipient} {channel} "commentary json""#);
            format!("({as_sampled} | {as_rendered}) {message} {}", lark.json(schema)?)
        }
        CallSyntax::FunctionTags => {
            let arguments = argument_list(lark, schema, "", |lark, key, schema| {
                let start = quoted(&format!("<parameter={key}>\n"));
                Ok(format!(r#"{start} {} "\n""#, lark.tagged_value(schema, "\n</parameter>")?))
            })?;
            format!(r#"{} {arguments} "</function>\n""#, quoted(&format!("\n<function={name}>\n")))
        }
        CallSyntax::KeyTags => {
            let arguments = argument_list(lark, schema, "", |lark, key, schema| {
                let [open, close, value] = ["<arg_key>", "</arg_key>", "<arg_value>"].map(|marker| lark.marker(marker));
                let rest = lark.tagged_value(schema, "</arg_value>")?;
                Ok(format!("{open} {} {close} {OPTIONAL_NEWLINE} {value} {rest} {OPTIONAL_NEWLINE}", quoted(key)))
            })?;
            format!("{} {OPTIONAL_NEWLINE} {arguments}", quoted(name))
        }
        CallSyntax::Python { is_in_list } => {
            let arguments = argument_list(lark, schema, r#"", ""#, |lark, key, schema| {
                Ok(format!("{} {}", quoted(&format!("{key}=")), lark.json(schema)?))
            })?;
            let call = format!(r#"{} {arguments} ")""#, quoted(&format!("{name}(")));
            if is_in_list { format!(r#""[" {call} "]""#) } else { call }
        }
    })
}

/// Matches a function's arguments in the order of its schema. Those that are not required may be left out.
fn argument_list(
    lark: &mut LarkWriter,
    schema: Schema,
    separator: &str,
    argument: impl Fn(&mut LarkWriter, &str, Schema) -> Result<String>,
) -> Result<String> {
    // These match the arguments after the current one: as the start of the list, and after another argument.
    let mut as_start = String::new();
    let mut as_continuation = String::new();
    for (key, value) in schema.value["properties"].as_object().into_iter().flatten().rev() {
        let body = argument(lark, key, Schema { value, ..schema })?;
        let current = lark.rule(&body);
        let with_current = format!("{current} {as_continuation}");
        if required_names(schema.value).any(|name| name == key) {
            as_start = lark.rule(&with_current);
            as_continuation = lark.rule(&format!("{separator} {with_current}"));
        } else {
            let choice =
                if as_start.is_empty() { format!("({with_current})?") } else { format!("{with_current} | {as_start}") };
            as_start = lark.rule(&choice);
            as_continuation = lark.rule(&format!("({separator} {current})? {as_continuation}"));
        }
    }
    Ok(as_start)
}
