//! Writes the grammar of a reply with structured output, strict tools or a forced tool call. Each call format's grammar
//! allows only what its parser reads.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{CallSyntax, ToolCallFormat, gemma};
use crate::Tokenizer;
use crate::chat::reasoning::ReasoningStart;
use crate::grammar::lark::{
    ANY_TEXT, LarkWriter, OPTIONAL_NEWLINE, Schema, argument_list, one_of, quoted, required_names,
};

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
            let after_open = self.calls_after_opener(lark, format, &call);
            let allows_any_text = content.is_none() && !self.requires_call;
            if format.syntax == CallSyntax::Glm4 {
                // The prompt ends with the opener. A line break after it starts text, and anything else a call.
                if allows_any_text {
                    alternatives.push(format!(r#""\n" {}"#, text_or_calls(lark, format, &after_open)));
                }
                alternatives.push(after_open);
            } else if allows_any_text {
                return text_or_calls(lark, format, &after_open);
            } else {
                alternatives.push(format!("{} {after_open}", lark.marker(format.open)));
            }
        }
        alternatives.extend(content.filter(|_| !self.requires_call));
        format!("{} {}", self.tagged_reasoning(lark), one_of(&alternatives))
    }

    /// Matches all of a reply's calls, from after the first one's opener.
    fn calls_after_opener(&self, lark: &LarkWriter, format: &ToolCallFormat, call: &str) -> String {
        let open = lark.marker(format.open);
        let close = lark.marker(format.close);
        match (format.syntax, self.allows_parallel_calls && !open.is_empty()) {
            (CallSyntax::JsonList, true) => format!(r#""[" {call} (", " {call})* "]" {close}"#),
            (CallSyntax::JsonList, false) => format!(r#""[" {call} "]" {close}"#),
            (_, true) => format!("{call} {close} ({OPTIONAL_NEWLINE} {open} {call} {close})*"),
            (_, false) => format!("{call} {close}"),
        }
    }

    fn tagged_reasoning(&self, lark: &mut LarkWriter) -> String {
        let mut rest = |close| format!(r#"{} ("\n" | "\n\n")?"#, lark.text_until(ANY_TEXT, close));
        match self.reasoning {
            ReasoningStart::Never => String::new(),
            ReasoningStart::InPrompt(tags) => rest(tags.close),
            ReasoningStart::Optional(tags) => {
                let rest = rest(tags.close);
                format!("({} {rest})?", tags.open_parts().map(|part| lark.marker(part)).join(" "))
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
    let text = lark.text_without(format.openers());
    let through_opener = Vec::from_iter(format.openers().iter().map(|opener| lark.text_until(&text, opener)));
    format!("({text} | {} {after_open})", one_of(&through_opener))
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

fn call_body(lark: &mut LarkWriter, format: &ToolCallFormat, name: &str, schema: Schema) -> Result<String> {
    let json_call = |lark: &mut LarkWriter, key: &str| {
        let start = quoted(&format!(r#"{{"name": {}, "{key}": "#, json!(name)));
        anyhow::Ok(format!(r#"{start} {} "}}""#, lark.json(schema)?))
    };
    Ok(match format.syntax {
        CallSyntax::Hermes => format!("{OPTIONAL_NEWLINE} {} {OPTIONAL_NEWLINE}", json_call(lark, "arguments")?),
        CallSyntax::JsonList => json_call(lark, "arguments")?,
        CallSyntax::Gemma => gemma::call_grammar(lark, name, schema)?,
        CallSyntax::Glm4 => format!("{} {}", quoted(&format!("{name}\n")), lark.json(schema)?),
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
