//! A record as a reader gives it, and the values in one.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};

/// Begins the text that stands for NaN or an infinity, which JSON lacks. It is a character that no text may hold.
pub(crate) const NOT_FINITE: &str = "\u{fdd0}";

/// Where the answer is looked for after `reward_model`, in order.
pub(crate) const ANSWERS: [&str; 3] = ["reward_model.ground_truth", "ground_truth", "answer"];
/// What stored trajectories have beside `prompt` and `reward_model.ground_truth`, which hold only text.
pub(crate) const PROMPT_JSON: &str = "prompt_json";
/// A stored episode's other sequences, as JSON.
pub(crate) const EARLIER: &str = "earlier_sequences";
pub(crate) const TRUTH_JSON: &str = "ground_truth_json";
/// The columns that hold a whole chat, a system prompt, and what an instruction is about.
pub(crate) const CONVERSATIONS: [&str; 2] = ["messages", "conversations"];
pub(crate) const SYSTEM: [&str; 2] = ["system", "system_prompt"];
pub(crate) const INPUTS: [&str; 2] = ["input", "context"];
/// A row's own variables for the chat template, as TRL names them.
pub(crate) const TEMPLATE_ARGS: &str = "chat_template_kwargs";
/// As verl and TRL name them.
pub(crate) const MEDIA: [&str; 6] = ["images", "image", "videos", "video", "audios", "audio"];

/// Letter case, spaces, hyphens and underscores do not count.
pub(crate) fn same_name(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|&c| !c.is_whitespace() && c != '_' && c != '-').flat_map(char::to_lowercase)
    }
    // Every row is searched for columns that it lacks, and the first letters tell most names apart.
    let differ = |(a, b): (u8, u8)| a.is_ascii_alphabetic() && b.is_ascii_alphabetic() && !a.eq_ignore_ascii_case(&b);
    !a.bytes().zip(b.bytes()).next().is_some_and(differ) && letters(a).eq(letters(b))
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

    pub fn has_any(self, names: &[&str]) -> Result<bool> {
        names.iter().try_fold(false, |any, name| Ok(any || self.has(name)?))
    }

    /// The columns that may hold what its request is about. `context` counts only beside Dolly's `instruction`.
    pub fn input_columns(self) -> Result<&'static [&'static str]> {
        Ok(if self.has("instruction")? { &INPUTS } else { &INPUTS[..1] })
    }

    /// A column's value, unless it is null.
    pub fn number(self, name: &str) -> Result<Option<&'a Value>> {
        Ok(self.column(name)?.map(|(_, value)| value).filter(|value| !value.is_null()))
    }

    /// The same where NaN counts as null, as it does in pandas.
    pub fn get(self, name: &str) -> Result<Option<&'a Value>> {
        Ok(self.number(name)?.filter(|value| !is_not_finite(value)))
    }

    /// A column's value, null too, or a field within one, as in `extra_info.answer`.
    pub fn at_path(self, path: &str) -> Result<Option<Value>> {
        if let Some((_, value)) = self.column(path)? {
            return Ok(Some(plain(value.clone())));
        }
        let Some((first, rest)) = path.split_once('.') else { return Ok(None) };
        match self.column(first)?.map(|(_, value)| decoded(value)).transpose()?.as_deref() {
            Some(Value::Object(fields)) => Record(fields).at_path(rest),
            Some(Value::Null) => Ok(Some(Value::Null)),
            _ => Ok(None),
        }
    }

    /// For messages.
    pub fn names(self) -> String {
        self.0.keys().take(40).map(|name| format!("`{}`", name.escape_debug())).collect::<Vec<_>>().join(", ")
    }
}

/// Without its picture, a question about one would be trained on as if it made sense.
pub(crate) fn refuse_media(record: Record) -> Result<()> {
    fn is_something(value: &Value) -> bool {
        match value {
            Value::String(text) => !["", "[]"].contains(&text.trim()) && !is_not_finite(value),
            Value::Array(items) => items.iter().any(is_something),
            Value::Object(fields) => fields.values().any(|field| field.is_number() || is_something(field)),
            _ => false,
        }
    }
    for (name, value) in record.0.iter().filter(|(name, _)| MEDIA.iter().any(|media| same_name(name, media))) {
        ensure!(
            !is_something(value),
            "it has `{name}`, and rlhf reads text only, not images, videos or sound; remove such rows, or the column \
             if the prompts do without it"
        );
    }
    Ok(())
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

/// A list or struct that a writer stored as JSON in a string.
pub(crate) fn decoded(value: &Value) -> Result<Cow<'_, Value>> {
    let Some(text) = value.as_str().map(str::trim).filter(|text| text.starts_with(['[', '{'])) else {
        return Ok(Cow::Borrowed(value));
    };
    let Ok(parsed) = serde_json::from_str(text) else {
        // Taking these for a bare question would train on their brackets.
        let start: String = text.chars().filter(|c| !c.is_whitespace()).take(16).collect();
        let is_a_field = |quote: char| {
            let rest = start.trim_start_matches('[').strip_prefix('{').and_then(|rest| rest.strip_prefix(quote));
            rest.is_some_and(|rest| {
                ["role", "content", "style", "ground_truth"].iter().any(|name| rest.starts_with(name))
            })
        };
        ensure!(!is_a_field('\''), "it is printed as Python, not as JSON; save it with json.dumps, or as Parquet");
        ensure!(!is_a_field('"'), "it starts as JSON, but is not valid JSON; mend it");
        return Ok(Cow::Borrowed(value));
    };
    Ok(Cow::Owned(parsed))
}

pub(crate) fn common_start<'a>(a: &'a str, b: &str) -> &'a str {
    &a[..a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|(letter, _)| letter.len_utf8()).sum()]
}
