//! A record is a row as a file reader returns it: a JSON object that has not been interpreted yet. This module looks up
//! its columns and converts its values.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};

/// JSON has no NaN or infinity, so readers represent them as strings with this prefix. It is a Unicode noncharacter,
/// which real text does not contain.
pub(crate) const NOT_FINITE: &str = "\u{fdd0}";

/// The columns that are searched for the ground truth, in order, if the `reward_model` struct has none.
pub(crate) const ANSWER_COLUMNS: [&str; 3] = ["reward_model.ground_truth", "ground_truth", "answer"];
/// A column of stored trajectories with the full messages as JSON, because `prompt` holds only roles and texts.
pub(crate) const PROMPT_JSON: &str = "prompt_json";
/// A column of stored trajectories with an episode's earlier sequences as JSON.
pub(crate) const EARLIER_SEQUENCES: &str = "earlier_sequences";
/// A column of stored trajectories with the policy's turns as JSON.
pub(crate) const POLICY_TURNS: &str = "policy_turns";
/// A column of stored trajectories with the typed ground truth, because `reward_model.ground_truth` holds only text.
pub(crate) const TRUTH_JSON: &str = "ground_truth_json";
/// The columns that hold a whole chat.
pub(crate) const CHAT_COLUMNS: [&str; 2] = ["messages", "conversations"];
pub(crate) const SYSTEM_COLUMNS: [&str; 2] = ["system", "system_prompt"];
/// The columns that hold the text that an instruction refers to, as Alpaca and Dolly name them.
pub(crate) const INPUT_COLUMNS: [&str; 2] = ["input", "context"];
/// The column with a row's own chat template variables, as TRL names it.
pub(crate) const TEMPLATE_ARGS: &str = "chat_template_kwargs";
/// The columns in which verl and TRL keep images, video and audio.
pub(crate) const MEDIA_COLUMNS: [&str; 6] = ["images", "image", "videos", "video", "audios", "audio"];

/// Compares two column names, ignoring case, spaces, hyphens and underscores.
pub(crate) fn same_name(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|&c| !c.is_whitespace() && c != '_' && c != '-').flat_map(char::to_lowercase)
    }
    // This is a fast path. Every row is searched for columns that it lacks, and most names differ in their first
    // letter.
    let differ = |(a, b): (u8, u8)| a.is_ascii_alphabetic() && b.is_ascii_alphabetic() && !a.eq_ignore_ascii_case(&b);
    !a.bytes().zip(b.bytes()).next().is_some_and(differ) && letters(a).eq(letters(b))
}

/// A row's columns, or the fields of a struct in one.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a>(pub &'a Map<String, Value>);

impl<'a> Record<'a> {
    /// Finds the column called `name`, or else the only column that matches it under [`same_name`].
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

    pub fn has_any(self, names: &[&str]) -> Result<bool> {
        for name in names {
            if self.has(name)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns the [`INPUT_COLUMNS`] that apply to this record. `context` applies only beside Dolly's `instruction`.
    pub fn input_columns(self) -> Result<&'static [&'static str]> {
        Ok(if self.has("instruction")? { &INPUT_COLUMNS } else { &INPUT_COLUMNS[..1] })
    }

    /// Returns a column's value unless it is null. A NaN is returned, so that the caller can report it.
    pub fn get_or_nan(self, name: &str) -> Result<Option<&'a Value>> {
        Ok(self.column(name)?.map(|(_, value)| value).filter(|value| !value.is_null()))
    }

    /// Returns a column's value unless it is null or NaN. pandas writes missing values as NaN.
    pub fn get(self, name: &str) -> Result<Option<&'a Value>> {
        Ok(self.get_or_nan(name)?.filter(|value| !is_not_finite(value)))
    }

    /// Returns the value of a column, or of a nested field such as `extra_info.answer`. A null value is returned too.
    pub fn at_path(self, path: &str) -> Result<Option<Value>> {
        if let Some((_, value)) = self.column(path)? {
            return Ok(Some(nan_to_null(value.clone())));
        }
        let Some((first, rest)) = path.split_once('.') else { return Ok(None) };
        match self.column(first)?.map(|(_, value)| parse_embedded_json(value)).transpose()?.as_deref() {
            Some(Value::Object(fields)) => Record(fields).at_path(rest),
            Some(Value::Null) => Ok(Some(Value::Null)),
            _ => Ok(None),
        }
    }

    /// Lists the first columns' names for an error message.
    pub fn column_list(self) -> String {
        self.0.keys().take(40).map(|name| format!("`{}`", name.escape_debug())).collect::<Vec<_>>().join(", ")
    }
}

/// Fails if a record has an image, a video or audio. Ignoring it would train on a question that makes no sense alone.
pub(crate) fn reject_media(record: Record) -> Result<()> {
    fn has_content(value: &Value) -> bool {
        match value {
            Value::String(text) => !["", "[]"].contains(&text.trim()) && !is_not_finite(value),
            Value::Array(items) => items.iter().any(has_content),
            Value::Object(fields) => fields.values().any(|field| field.is_number() || has_content(field)),
            _ => false,
        }
    }
    for (name, value) in record.0.iter().filter(|(name, _)| MEDIA_COLUMNS.iter().any(|media| same_name(name, media))) {
        ensure!(
            !has_content(value),
            "it has `{name}`, and rlhf reads text only, not images, videos or sound; remove such rows, or the column \
             if the prompts do without it"
        );
    }
    Ok(())
}

fn is_not_finite(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.starts_with(NOT_FINITE))
}

/// Replaces each [`NOT_FINITE`] placeholder with null, which leaves ordinary JSON.
pub(crate) fn nan_to_null(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(nan_to_null).collect(),
        Value::Object(fields) => fields.into_iter().map(|(name, value)| (name, nan_to_null(value))).collect(),
        value if is_not_finite(&value) => Value::Null,
        value => value,
    }
}

/// Converts a value to text. A string is unchanged, a whole number has no decimal point, and anything else is JSON.
pub(crate) fn to_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => nan_to_null(other.clone()).to_string(),
    }
}

/// Formats the start of a value for an error message.
pub(crate) fn preview(value: &Value) -> String {
    let json = if is_not_finite(value) { to_text(value) } else { value.to_string() }.replace(NOT_FINITE, "");
    json.char_indices().nth(60).map_or(json.clone(), |(end, _)| format!("{}…", &json[..end]))
}

/// Parses a list or struct that a writer stored as JSON in a string. Any other value is returned unchanged.
pub(crate) fn parse_embedded_json(value: &Value) -> Result<Cow<'_, Value>> {
    let Some(text) = value.as_str().map(str::trim).filter(|text| text.starts_with(['[', '{'])) else {
        return Ok(Cow::Borrowed(value));
    };
    let Ok(parsed) = serde_json::from_str(text) else {
        // Text that looks like malformed messages is an error, because treating it as a question would train on its
        // brackets.
        let start: String = text.chars().filter(|c| !c.is_whitespace()).take(16).collect();
        let starts_with_known_field = |quote: char| {
            let rest = start.trim_start_matches('[').strip_prefix('{').and_then(|rest| rest.strip_prefix(quote));
            rest.is_some_and(|rest| {
                ["role", "content", "style", "ground_truth"].iter().any(|name| rest.starts_with(name))
            })
        };
        ensure!(
            !starts_with_known_field('\''),
            "it is printed as Python, not as JSON; save it with json.dumps, or as Parquet"
        );
        ensure!(!starts_with_known_field('"'), "it starts as JSON, but is not valid JSON; fix it");
        return Ok(Cow::Borrowed(value));
    };
    Ok(Cow::Owned(parsed))
}

pub(crate) fn common_prefix<'a>(a: &'a str, b: &str) -> &'a str {
    let shared = a.chars().zip(b.chars()).take_while(|(a, b)| a == b);
    let length: usize = shared.map(|(c, _)| c.len_utf8()).sum();
    &a[..length]
}
