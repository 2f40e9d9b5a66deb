//! Writes a grammar in llguidance's Lark syntax. Each method returns an expression, and defines the rules that it
//! needs.

use anyhow::{Context, Result, bail, ensure};
use llguidance::regex_to_lark;
use serde_json::{Value, json};

use crate::Tokenizer;

/// The terminal for any text.
pub const ANY_TEXT: &str = "ANY_TEXT";
pub const OPTIONAL_NEWLINE: &str = r#""\n"?"#;
/// The most `$ref`s and unions that are followed to find the type of an argument.
const MAX_DEPTH: usize = 8;

pub struct LarkWriter<'a> {
    tokenizer: &'a Tokenizer,
    definitions: Vec<String>,
}

/// A JSON schema, within the one that its `$ref`s refer to.
#[derive(Clone, Copy)]
pub struct Schema<'a> {
    pub value: &'a Value,
    pub root: &'a Value,
    /// Whether a keyword that cannot be enforced is an error. Otherwise it is ignored.
    pub is_strict: bool,
}

/// Returns the expression for exactly this text.
pub fn quoted(text: &str) -> String {
    json!(text).to_string()
}

pub fn one_of(alternatives: &[String]) -> String {
    format!("({})", alternatives.join(" | "))
}

impl<'a> LarkWriter<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, definitions: vec![format!("{ANY_TEXT}: /(?s:.*)/")] }
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}\n", self.definitions.join("\n"))
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.define("rule", "", body)
    }

    /// Defines a rule that refers to itself. `body` receives its name.
    pub fn recursive_rule(&mut self, body: impl FnOnce(&str) -> String) -> String {
        let body = body(&self.next_name("rule"));
        self.rule(&body)
    }

    pub fn check_size(&self) -> Result<()> {
        ensure!(self.definitions.len() < 10_000, "the schema is too large");
        Ok(())
    }

    fn terminal(&mut self, body: &str) -> String {
        self.define("TERMINAL", "", body)
    }

    fn next_name(&self, prefix: &str) -> String {
        format!("{prefix}_{}", self.definitions.len())
    }

    fn define(&mut self, prefix: &str, attributes: &str, body: &str) -> String {
        let name = self.next_name(prefix);
        self.definitions.push(format!("{name}{attributes}: {body}"));
        name
    }

    pub fn has_token(&self, text: &str) -> bool {
        self.tokenizer.token_id(text).is_some()
    }

    fn special_token(&self, text: &str) -> Option<String> {
        let id = self.tokenizer.token_id(text)?;
        self.tokenizer.special_token(id).map(|_| format!("<[{id}]>"))
    }

    /// Returns the expression for one of a format's markers, which may be a special token or ordinary text.
    pub fn marker(&self, text: &str) -> String {
        if text.is_empty() {
            return String::new();
        }
        self.special_token(text).unwrap_or_else(|| quoted(text))
    }

    /// Returns a terminal for any text that contains none of the `markers`.
    pub fn text_without(&mut self, markers: &[&str]) -> String {
        let any_marker = one_of(&Vec::from_iter(markers.iter().map(|marker| quoted(marker))));
        self.terminal(&format!("{ANY_TEXT} & ~({ANY_TEXT} {any_marker} {ANY_TEXT})"))
    }

    /// Matches the terminal `text`, and then the first `marker` after it.
    pub fn text_until(&mut self, text: &str, marker: &str) -> String {
        match self.special_token(marker) {
            Some(token) => format!("{text} {token}"),
            None => self.define("rule", "[lazy]", &format!("{text} {}", quoted(marker))),
        }
    }

    /// Matches JSON on one line, spaced as Python's `json.dumps` does it. With free white space, a model can write
    /// nothing else until it reaches its length limit.
    pub fn json(&mut self, schema: Schema) -> Result<String> {
        let mut fields = match schema.value {
            Value::Object(fields) => fields.clone(),
            Value::Bool(true) => Default::default(),
            _ => bail!("a schema must be a JSON object"),
        };
        for name in ["$defs", "definitions"] {
            if let Some(definitions) = schema.root.get(name) {
                fields.entry(name).or_insert(definitions.clone());
            }
        }
        let options = json!({
            "whitespace_flexible": false,
            "item_separator": ", ",
            "key_separator": ": ",
            "lenient": !schema.is_strict,
        });
        fields.insert("x-guidance".into(), options);
        Ok(self.rule(&format!("%json {}", Value::Object(fields))))
    }

    /// Matches a value between tags, and then the `closer`. A string is written there as it is, and any other value as
    /// JSON.
    pub fn tagged_value(&mut self, schema: Schema, closer: &str) -> Result<String> {
        self.tagged_value_within(schema, closer, MAX_DEPTH)
    }

    fn tagged_value_within(&mut self, schema: Schema, closer: &str, depth: usize) -> Result<String> {
        ensure!(depth > 0, "an argument's `$ref`s and unions are nested more than {MAX_DEPTH} deep");
        self.check_size()?;
        let value = schema.value;
        if let Some(constants) = constants(value) {
            let written = |constant: &Value| quoted(&constant.as_str().map_or(constant.to_string(), String::from));
            return Ok(format!("{} {}", one_of(&Vec::from_iter(constants.iter().map(written))), self.marker(closer)));
        }
        if let Some(branches) = branches(schema)? {
            let mut alternatives = Vec::new();
            for value in &branches {
                alternatives.push(self.tagged_value_within(Schema { value, ..schema }, closer, depth - 1)?);
            }
            return Ok(self.rule(&one_of(&alternatives)));
        }
        if value["type"] != "string" {
            return Ok(format!("{} {}", self.json(schema)?, self.marker(closer)));
        }
        ensure!(
            !schema.is_strict || value["format"].is_null(),
            "a string's `format` cannot be enforced in this model's tool calls; use a `pattern`"
        );
        let text = self.terminal(&string_regexes(value).join(" & "));
        Ok(self.text_until(&text, closer))
    }
}

/// Matches a function's arguments in the order of its schema. Those that are not required may be left out.
pub fn argument_list(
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

pub fn required_names(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Returns the values of a schema's `const` or `enum`.
pub fn constants(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// Returns the schemas that a `$ref`, a union or a list of types stands for.
pub fn branches(Schema { value, root, .. }: Schema) -> Result<Option<Vec<Value>>> {
    if let Some(reference) = value["$ref"].as_str() {
        let target = reference.strip_prefix('#').and_then(|pointer| root.pointer(pointer));
        return Ok(Some(vec![target.with_context(|| format!("the schema has no `{reference}`"))?.clone()]));
    }
    if let Some(types) = value["type"].as_array() {
        let with_type = |name: &Value| {
            let mut branch = value.clone();
            branch["type"] = name.clone();
            branch
        };
        return Ok(Some(types.iter().map(with_type).collect()));
    }
    Ok(value["anyOf"].as_array().or(value["oneOf"].as_array()).cloned())
}

/// Returns the regular expressions that a string must match in full, for its length and its pattern.
fn string_regexes(schema: &Value) -> Vec<String> {
    let min_length = schema["minLength"].as_u64().unwrap_or(0);
    let max_length = schema["maxLength"].as_u64().map(|length| length.to_string()).unwrap_or_default();
    let mut regexes = vec![format!("/(?s:.{{{min_length},{max_length}}})/")];
    if let Some(pattern) = schema["pattern"].as_str() {
        // JSON Schema's patterns match anywhere in the string unless they are anchored.
        let (before, pattern) = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |rest| ("", rest));
        let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
        let (pattern, after) = anchored.map_or((pattern, "(?s:.*)"), |rest| (rest, ""));
        regexes.push(format!("/{before}(?:{}){after}/", regex_to_lark(pattern, "dw")));
    }
    regexes
}
