//! One row of data: verl's schema, and the columns of a stored trajectory.

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::Origin;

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
        let verl = [&*self.prompt, &self.data_source, "ability", "reward_model", "extra_info"];
        let stored = ["response", "reward", "prompt_ids", "response_ids", "response_mask", "rollout_log_probs", "uid"];
        verl.contains(&column) || stored.contains(&column)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// Further fields, such as `tool_calls`, for the chat template.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl Message {
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: "user".into(), content: content.into(), other: Map::new() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Row {
    pub origin: Origin,
    pub data_source: Option<String>,
    /// Empty only beside `prompt_ids`.
    pub prompt: Vec<Message>,
    pub ability: Option<String>,
    pub ground_truth: Option<String>,
    /// As JSON.
    pub extra_info: Option<String>,
    pub uid: Option<String>,
    pub prompt_ids: Option<Vec<u32>>,
    pub response: Option<String>,
    pub response_ids: Option<Vec<u32>>,
    pub response_mask: Option<Vec<bool>>,
    pub rollout_log_probs: Option<Vec<f32>>,
    pub reward: Option<f64>,
}

impl Row {
    pub fn has_response(&self) -> bool {
        self.response.is_some() || self.response_ids.is_some()
    }

    pub(crate) fn parse(record: Map<String, Value>, origin: Origin, columns: &Columns) -> Result<Self> {
        let field = |name: &str| record.get(name).filter(|value| !value.is_null());
        let ids = |name: &str| list(name, field(name), "a token id", |id| u32::try_from(whole(id)?).ok());

        let prompt_ids = ids("prompt_ids")?;
        ensure!(prompt_ids.as_ref().is_none_or(|ids| !ids.is_empty()), "`prompt_ids` is empty");
        let prompt = match field(&columns.prompt) {
            Some(prompt) => messages(prompt).with_context(|| format!("`{}`", columns.prompt))?,
            None if prompt_ids.is_some() => Vec::new(),
            None if record.contains_key(&columns.prompt) => bail!("`{}` is null", columns.prompt),
            None => bail!(
                "there is no `{}` column, only {}; name the prompt's column with data.prompt_key",
                columns.prompt,
                record.keys().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
            ),
        };
        let reward = field("reward").map(|reward| {
            let number =
                reward.as_f64().or(reward.as_bool().map(f64::from)).filter(|&number| (number as f32).is_finite());
            number.with_context(|| format!("`reward` is {}, not a finite number", brief(reward)))
        });
        let is_trained = |flag: &Value| flag.as_bool().or(whole(flag).filter(|&flag| flag <= 1).map(|flag| flag == 1));
        // Rounding can leave the log of a certain token a hair above 0.
        let log_prob = |value: &Value| {
            value.as_f64().map(|value| value as f32).filter(|value| value.is_finite() && *value <= 1e-5)
        };
        Ok(Self {
            origin,
            data_source: field(&columns.data_source).map(text),
            prompt,
            ability: field("ability").map(text),
            ground_truth: field("reward_model")
                .and_then(|model| decoded(model).get("ground_truth").filter(|t| !t.is_null()).map(text)),
            extra_info: field("extra_info").map(|extra| decoded(extra).to_string()),
            uid: field("uid").map(text),
            prompt_ids,
            response: match field("response") {
                Some(nested @ (Value::Array(_) | Value::Object(_))) => {
                    bail!("`response` is {}, not text", brief(nested))
                }
                response => response.map(text),
            },
            response_ids: ids("response_ids")?,
            response_mask: list("response_mask", field("response_mask"), "0 or 1", is_trained)?,
            rollout_log_probs: list(
                "rollout_log_probs",
                field("rollout_log_probs"),
                "a log-probability: finite, and at most 0",
                log_prob,
            )?,
            reward: reward.transpose()?,
        })
    }
}

/// A list or struct that a writer stored as JSON in a string.
fn decoded(value: &Value) -> Value {
    let parsed = value.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
    parsed.filter(|parsed| parsed.is_array() || parsed.is_object()).unwrap_or_else(|| value.clone())
}

/// Text as it is, a whole number as its digits, and anything else as JSON.
fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}

fn whole(value: &Value) -> Option<u64> {
    value
        .as_u64()
        .or(value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as u64))
}

fn brief(value: &Value) -> String {
    let json = value.to_string();
    json.char_indices().nth(60).map_or(json.clone(), |(end, _)| format!("{}…", &json[..end]))
}

fn list<T>(
    name: &str,
    value: Option<&Value>,
    expected: &str,
    convert: impl Fn(&Value) -> Option<T>,
) -> Result<Option<Vec<T>>> {
    let Some(value) = value else { return Ok(None) };
    let Value::Array(items) = decoded(value) else { bail!("`{name}` is {}, not a list", brief(value)) };
    let convert =
        |item| convert(item).with_context(|| format!("`{name}` holds {}, which is not {expected}", brief(item)));
    items.iter().map(convert).collect::<Result<_>>().map(Some)
}

fn messages(prompt: &Value) -> Result<Vec<Message>> {
    let items = match (prompt, decoded(prompt)) {
        (Value::String(question), Value::Array(items)) if !items.iter().all(Value::is_object) => {
            return Ok(vec![Message::user(question)]);
        }
        (_, Value::Array(items)) => items,
        (Value::String(question), _) => {
            ensure!(!question.is_empty(), "it is empty");
            return Ok(vec![Message::user(question)]);
        }
        (other, _) => bail!("it is {}, not text or a list of messages", brief(other)),
    };
    ensure!(!items.is_empty(), "it is empty: there are no messages");
    let message = |(item, number): (Value, usize)| {
        let Value::Object(mut other) = item else {
            bail!("message {number} is {}, not a role and content", brief(&item))
        };
        // Parquet gives every message all the fields that any has.
        other.retain(|_, value| !value.is_null());
        let mut take = |name: &str| match other.shift_remove(name) {
            Some(Value::String(text)) => Ok(text),
            Some(value) => bail!("the `{name}` of message {number} is {}, not text", brief(&value)),
            None => bail!("message {number} has no `{name}`"),
        };
        Ok(Message { role: take("role")?, content: take("content")?, other })
    };
    items.into_iter().zip(1..).map(message).collect()
}
