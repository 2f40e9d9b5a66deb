//! A record as a reader gives it, and how its columns are named.

use anyhow::{Result, bail};
use serde_json::{Map, Value};

/// Begins the text that stands for NaN or an infinity, which JSON lacks. It is a character that no text may hold.
pub(crate) const NOT_FINITE: &str = "\u{fdd0}";

/// What stands for `prompt` where there is no such column.
pub(crate) const QUESTIONS: [&str; 2] = ["question", "problem"];
/// Where the answer is looked for after `reward_model`, in order.
pub(crate) const ANSWERS: [&str; 3] = ["reward_model.ground_truth", "ground_truth", "answer"];
pub(crate) const TRUTH_JSON: &str = "ground_truth_json";
const OTHERS: &str = "ability reward_model reward_model.style extra_info response reward prompt_ids templated_prompt \
                      response_ids response_mask rollout_log_probs uid input output gts score step";

/// The names of the columns that a user can choose.
#[derive(Clone, Debug)]
pub struct Columns {
    pub prompt: String,
    pub data_source: String,
}

impl Default for Columns {
    fn default() -> Self {
        Self { prompt: "prompt".into(), data_source: "data_source".into() }
    }
}

impl Columns {
    pub(crate) fn is_read(&self, column: &str) -> bool {
        let named = [&*self.prompt, &self.data_source, TRUTH_JSON].into_iter().chain(QUESTIONS).chain(ANSWERS);
        named.chain(OTHERS.split(' ')).any(|name| same_name(column, name)) || column.starts_with("extra_info.")
    }

    pub(crate) fn gives_prompt(&self, column: &str) -> bool {
        [&self.prompt, "prompt_ids", "input"].iter().chain(&QUESTIONS).any(|name| same_name(column, name))
    }

    pub(crate) fn is_answer(column: &str) -> bool {
        ANSWERS.iter().any(|name| same_name(column, name))
    }
}

/// Letter case, spaces, hyphens and underscores do not count.
pub(crate) fn same_name(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|&c| !c.is_whitespace() && c != '_' && c != '-').flat_map(char::to_lowercase)
    }
    letters(a).eq(letters(b))
}

/// A row's columns, or the fields of a struct in one.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a>(pub &'a Map<String, Value>);

impl<'a> Record<'a> {
    /// The column with this name, or else the only one that is spelt like it.
    pub fn column(self, name: &str) -> Result<Option<(&'a String, &'a Value)>> {
        if let Some(exact) = self.0.get_key_value(name) {
            return Ok(Some(exact));
        }
        let mut alike = self.0.iter().filter(|(column, _)| same_name(column, name));
        match (alike.next(), alike.next()) {
            (Some((first, _)), Some((second, _))) => {
                bail!("both `{first}` and `{second}` could be `{name}`; rename one")
            }
            (only, _) => Ok(only),
        }
    }

    pub fn has(self, name: &str) -> Result<bool> {
        Ok(self.column(name)?.is_some())
    }

    /// A column's value, unless it is null.
    pub fn number(self, name: &str) -> Result<Option<&'a Value>> {
        Ok(self.column(name)?.map(|(_, value)| value).filter(|value| !value.is_null()))
    }

    /// The same where NaN counts as null, as it does in pandas.
    pub fn get(self, name: &str) -> Result<Option<&'a Value>> {
        Ok(self.number(name)?.filter(|value| !is_not_finite(value)))
    }
}

fn is_not_finite(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.starts_with(NOT_FINITE))
}

/// With null for each NaN, so that it is plain JSON.
pub(crate) fn plain(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(plain).collect(),
        Value::Object(fields) => fields.into_iter().map(|(name, value)| (name, plain(value))).collect(),
        value if is_not_finite(&value) => Value::Null,
        value => value,
    }
}

/// Text as it is, a whole number as its digits, and anything else as JSON.
pub(crate) fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => plain(other.clone()).to_string(),
    }
}

/// For messages.
pub(crate) fn brief(value: &Value) -> String {
    let json = if is_not_finite(value) { text(value) } else { value.to_string() }.replace(NOT_FINITE, "");
    json.char_indices().nth(60).map_or(json.clone(), |(end, _)| format!("{}…", &json[..end]))
}
