//! Gemma 4's tool calls, such as `call:f{n:3,text:<|"|>a<|"|>}`: their parser and their grammar.
//!
//! The arguments resemble JSON, but keys are bare and sorted, and a string stands between two [`QUOTE`]s with no escapes.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::ToolCall;
use super::python::{MAX_DEPTH, Parser};
use crate::grammar::lark::{LarkWriter, Schema, argument_list, branches, constants, one_of, quoted};

pub const QUOTE: &str = "<|\"|>";
/// The most levels of objects, arrays, `$ref`s and unions in the schema of a constrained call.
const MAX_SCHEMA_DEPTH: usize = 16;
/// The keywords of arrays and objects that the grammar does not enforce.
const IGNORED_KEYWORDS: [&str; 11] = [
    "allOf",
    "not",
    "if",
    "prefixItems",
    "contains",
    "uniqueItems",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "dependentRequired",
];

pub fn from_gemma(text: &str) -> Result<Vec<ToolCall>> {
    let malformed = "it is not of the form call:NAME{KEY:VALUE,…}";
    let call = text.strip_prefix("call:").context(malformed)?;
    let (name, arguments) = call.split_at(call.find('{').context(malformed)?);
    let mut parser = Parser(arguments);
    let arguments = parse_value(&mut parser, 0)?;
    ensure!(parser.0.trim().is_empty(), "text follows its arguments");
    Ok(vec![ToolCall::new(name, &arguments)?])
}

/// Consumes a value, and returns it as JSON text.
fn parse_value(parser: &mut Parser, depth: usize) -> Result<String> {
    ensure!(depth < MAX_DEPTH, "a value is nested more than {MAX_DEPTH} deep");
    if parser.consume(QUOTE) {
        return Ok(json!(parser.until(QUOTE).context("a string does not end")?).to_string());
    }
    if parser.consume("[") {
        let items = parser.items("]", |parser| parse_value(parser, depth + 1))?;
        return Ok(format!("[{}]", items.join(", ")));
    }
    if parser.consume("{") {
        let fields = parser.items("}", |parser| {
            let key = parse_key(parser).context("an argument is not of the form KEY:VALUE")?;
            Ok(format!("{}: {}", json!(key), parse_value(parser, depth + 1)?))
        })?;
        return Ok(format!("{{{}}}", fields.join(", ")));
    }
    parser.scalar()
}

/// Consumes a key and its colon. Tool declarations quote some keys, so a model may do that too.
fn parse_key<'a>(parser: &mut Parser<'a>) -> Option<&'a str> {
    if parser.consume(QUOTE) {
        return parser.until(QUOTE).filter(|_| parser.consume(":"));
    }
    parser.until(":").map(str::trim).filter(|key| !key.is_empty() && !key.contains([',', '{', '}', '"']))
}

/// Returns the grammar of a call of the function `name`.
pub fn call_grammar(lark: &mut LarkWriter, name: &str, schema: Schema) -> Result<String> {
    Ok(format!("{} {}", quoted(&format!("call:{name}")), value_grammar(lark, schema, MAX_SCHEMA_DEPTH)?))
}

fn value_grammar(lark: &mut LarkWriter, schema: Schema, depth: usize) -> Result<String> {
    ensure!(depth > 0, "its schema is recursive, or nested more than {MAX_SCHEMA_DEPTH} deep");
    lark.check_size()?;
    let value = schema.value;
    if let Some(keyword) = IGNORED_KEYWORDS.iter().find(|keyword| !value[keyword].is_null()) {
        ensure!(!schema.is_strict, "`{keyword}` cannot be enforced in this model's tool calls");
    }
    if let Some(constants) = constants(value) {
        return Ok(one_of(&Vec::from_iter(constants.iter().map(|constant| constant_grammar(lark, constant)))));
    }
    if let Some(branches) = branches(schema)? {
        let mut alternatives = Vec::new();
        for value in &branches {
            alternatives.push(value_grammar(lark, Schema { value, ..schema }, depth - 1)?);
        }
        return Ok(lark.rule(&one_of(&alternatives)));
    }
    match value["type"].as_str() {
        Some("string") => Ok(format!("{} {}", lark.marker(QUOTE), lark.tagged_value(schema, QUOTE)?)),
        Some("array") => array_grammar(lark, schema, depth),
        Some("object") => object_grammar(lark, schema, depth),
        Some(_) => lark.json(schema),
        None if value["properties"].is_object() => object_grammar(lark, schema, depth),
        None => any_value(lark, schema),
    }
}

fn array_grammar(lark: &mut LarkWriter, schema: Schema, depth: usize) -> Result<String> {
    let item = value_grammar(lark, Schema { value: &schema.value["items"], ..schema }, depth - 1)?;
    let item = lark.rule(&item);
    let min_items = schema.value["minItems"].as_u64().unwrap_or(0);
    let items = match schema.value["maxItems"].as_u64() {
        Some(0) => return Ok(quoted("[]")),
        Some(1) => item,
        Some(max_items) => format!(r#"{item} ("," {item}){{{},{}}}"#, min_items.saturating_sub(1), max_items - 1),
        None => format!(r#"{item} ("," {item}){{{},}}"#, min_items.saturating_sub(1)),
    };
    Ok(format!(r#""[" ({items}){} "]""#, if min_items == 0 { "?" } else { "" }))
}

fn object_grammar(lark: &mut LarkWriter, schema: Schema, depth: usize) -> Result<String> {
    let Some(properties) = schema.value["properties"].as_object() else {
        let others = &schema.value["additionalProperties"];
        if others == false {
            return Ok(quoted("{}"));
        }
        return Ok(object_of(&value_grammar(lark, Schema { value: others, ..schema }, depth - 1)?));
    };
    let mut properties = Vec::from_iter(properties.clone());
    properties.sort_by_key(|(key, _)| key.to_lowercase());
    let sorted = json!({"properties": Value::from_iter(properties), "required": schema.value["required"]});
    let fields = argument_list(lark, Schema { value: &sorted, ..schema }, r#"",""#, |lark, key, schema| {
        Ok(format!("{} {}", quoted(&format!("{key}:")), value_grammar(lark, schema, depth - 1)?))
    })?;
    Ok(format!(r#""{{" {fields} "}}""#))
}

/// Matches an object with any keys, whose values match `value`.
fn object_of(value: &str) -> String {
    let field = format!(r#"/[\w.-]+:/ {value}"#);
    format!(r#""{{" ({field} ("," {field})*)? "}}""#)
}

fn any_value(lark: &mut LarkWriter, schema: Schema) -> Result<String> {
    let scalars = json!({"type": ["string", "number", "boolean", "null"]});
    let scalar = value_grammar(lark, Schema { value: &scalars, ..schema }, 2)?;
    Ok(lark.recursive_rule(|any| format!(r#"{scalar} | "[" ({any} ("," {any})*)? "]" | {}"#, object_of(any))))
}

fn constant_grammar(lark: &LarkWriter, constant: &Value) -> String {
    match constant {
        Value::String(text) => format!("{0} {1} {0}", lark.marker(QUOTE), quoted(text)),
        Value::Array(items) => {
            let items = Vec::from_iter(items.iter().map(|item| constant_grammar(lark, item)));
            format!(r#""[" {} "]""#, items.join(r#" "," "#))
        }
        Value::Object(fields) => {
            let field = |(key, value)| format!("{} {}", quoted(&format!("{key}:")), constant_grammar(lark, value));
            format!(r#""{{" {} "}}""#, Vec::from_iter(fields.iter().map(field)).join(r#" "," "#))
        }
        scalar => quoted(&scalar.to_string()),
    }
}
