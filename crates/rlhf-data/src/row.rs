//! One row of data: verl's schema, and the columns of a stored trajectory.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::record::{ANSWERS, QUESTIONS, Record, TRUTH_JSON, brief, plain, same_name, text};
use crate::{Columns, Origin, dump};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// Further fields, such as `tool_calls`, for the chat template.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), other: Map::new() }
    }

    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Row {
    #[serde(skip)]
    pub origin: Origin,
    pub data_source: Option<String>,
    /// Empty only beside `prompt_ids`.
    pub prompt: Vec<Message>,
    /// The prompt after the chat template and without special tokens, as verl's rollout dumps have it.
    pub templated_prompt: Option<String>,
    pub ability: Option<String>,
    pub style: Option<String>,
    /// As text: a whole number is its digits, and a list or struct its JSON.
    pub ground_truth: Option<String>,
    /// The same as JSON, unless the file has it as text.
    pub truth_json: Option<String>,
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

    /// In the type that the file gives it: text, a number, a boolean, a list or a struct. Null if there is none.
    pub fn typed_truth(&self) -> Value {
        let typed = self.truth_json.as_ref().and_then(|json| serde_json::from_str(json).ok());
        typed.unwrap_or_else(|| self.ground_truth.clone().into())
    }

    /// The same with a number or a boolean as text.
    pub fn truth_as_json(&self) -> Value {
        match self.typed_truth() {
            nested @ (Value::Array(_) | Value::Object(_)) => nested,
            _ => self.ground_truth.clone().into(),
        }
    }

    pub fn extra_as_json(&self) -> Value {
        self.extra_info.as_ref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    /// In verl's schema, with any trajectory columns. Reading that gives this row again.
    pub fn to_json(&self) -> Map<String, Value> {
        let reward_model =
            json!({"style": self.style.as_deref().unwrap_or("rule"), "ground_truth": self.truth_as_json()});
        let mask =
            self.response_mask.as_ref().map(|mask| mask.iter().map(|&trained| u8::from(trained)).collect::<Vec<_>>());
        // By way of the shortest spelling, so that -0.1 stays -0.1.
        let short =
            |values: &Vec<f32>| values.iter().map(|value| value.to_string().parse::<f64>().ok()).collect::<Vec<_>>();
        let columns = [
            ("data_source", json!(self.data_source)),
            ("prompt", json!((!self.prompt.is_empty()).then_some(&self.prompt))),
            ("ability", json!(self.ability)),
            ("reward_model", json!((self.ground_truth.is_some() || self.style.is_some()).then_some(reward_model))),
            ("extra_info", self.extra_as_json()),
            ("templated_prompt", json!(self.templated_prompt)),
            ("uid", json!(self.uid)),
            ("response", json!(self.response)),
            ("reward", json!(self.reward)),
            ("prompt_ids", json!(self.prompt_ids)),
            ("response_ids", json!(self.response_ids)),
            ("response_mask", json!(mask)),
            ("rollout_log_probs", json!(self.rollout_log_probs.as_ref().map(short))),
        ];
        columns.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.into(), value)).collect()
    }

    pub(crate) fn parse(mut record: Map<String, Value>, origin: Origin, columns: &Columns) -> Result<Self> {
        if !Record(&record).has(&columns.prompt)? && dump::is_dump(Record(&record))? {
            record = dump::as_trajectory(record, columns)?;
        }
        let record = Record(&record);
        let named = |name: &str| anyhow::Ok(record.get(name)?.map(text));
        let mut row = Self {
            origin,
            data_source: named(&columns.data_source)?,
            templated_prompt: named("templated_prompt")?,
            ability: named("ability")?,
            extra_info: extra_info(record)?,
            uid: named("uid")?,
            prompt_ids: list(record, "prompt_ids", "a token id", token_id)?,
            ..Self::default()
        };
        ensure!(row.prompt_ids.as_ref().is_none_or(|ids| !ids.is_empty()), "`prompt_ids` is empty");
        row.read_prompt(record, columns)?;
        row.read_answer(record)?;
        row.read_response(record)?;
        Ok(row)
    }

    fn read_prompt(&mut self, record: Record, columns: &Columns) -> Result<()> {
        let mut name = record.column(&columns.prompt)?.map(|(name, _)| name);
        if name.is_none() && columns.prompt == Columns::default().prompt {
            name = match [record.column(QUESTIONS[0])?, record.column(QUESTIONS[1])?] {
                [Some((a, _)), Some((b, _))] => {
                    bail!("both `{a}` and `{b}` could be the prompt; choose with data.prompt_key")
                }
                [first, second] => first.or(second).map(|(name, _)| name),
            };
        }
        match (name, name.map(|name| record.get(name)).transpose()?.flatten()) {
            (Some(name), Some(prompt)) => self.prompt = messages(prompt).with_context(|| format!("`{name}`"))?,
            _ if self.prompt_ids.is_some() => {}
            (Some(name), None) => {
                bail!("the prompt is missing: `{name}` is null or empty; fill it in, or remove the row")
            }
            (None, _) => bail!(
                "there is no `{}` column, only {}; each row must be one prompt, and data.prompt_key names its column",
                columns.prompt,
                record
                    .0
                    .keys()
                    .take(40)
                    .map(|name| format!("`{}`", name.escape_debug()))
                    .collect::<Vec<_>>()
                    .join(", ")
            ),
        }
        Ok(())
    }

    fn read_answer(&mut self, record: Record) -> Result<()> {
        let model = record.get("reward_model")?.map(decoded).transpose().context("`reward_model`")?;
        let nested = |name: &str| {
            model.as_ref().and_then(|model| model.as_object()).map_or(Ok(None), |fields| Record(fields).get(name))
        };
        self.style = nested("style")?.or(record.get("reward_model.style")?).map(text);
        let mut truth = nested("ground_truth")?;
        for name in ANSWERS {
            truth = truth.map_or_else(|| record.get(name), |truth| Ok(Some(truth)))?;
        }
        self.ground_truth = truth.map(text);
        // A column has one type, so stored trajectories have the text, and beside it what the text stands for. If the
        // text was edited since, it wins.
        let stored = record.get(TRUTH_JSON)?.and_then(|json| serde_json::from_str(json.as_str()?).ok());
        let typed = stored.filter(|stored| Some(text(stored)) == self.ground_truth).or_else(|| truth.cloned());
        self.truth_json = typed.filter(|typed| !typed.is_string()).map(|typed| plain(typed).to_string());
        Ok(())
    }

    fn read_response(&mut self, record: Record) -> Result<()> {
        self.response = match record.get("response")? {
            Some(nested @ (Value::Array(_) | Value::Object(_))) => bail!("`response` is {}, not text", brief(nested)),
            response => response.map(text),
        };
        self.response_ids = list(record, "response_ids", "a token id", token_id)?;
        if !self.has_response() {
            // The other columns are then unused, and may hold anything.
            return Ok(());
        }
        let is_trained = |flag: &Value| flag.as_bool().or(whole(flag).filter(|&flag| flag <= 1).map(|flag| flag == 1));
        self.response_mask = list(record, "response_mask", "0 or 1", is_trained)?;
        // Rounding can leave the log of a certain token a hair above 0.
        let log_prob = |value: &Value| number(value).map(|value| value as f32).filter(|value| *value <= 1e-5);
        self.rollout_log_probs =
            list(record, "rollout_log_probs", "a log-probability: finite, and at most 0", log_prob)?;
        let reward = |reward: &Value| {
            number(reward).with_context(|| format!("`reward` is {}, not a finite number", brief(reward)))
        };
        self.reward = record.number("reward")?.map(reward).transpose()?;
        Ok(())
    }
}

/// With any columns that pandas flattened into `extra_info.NAME`.
fn extra_info(record: Record) -> Result<Option<String>> {
    let flat =
        record.0.iter().filter_map(|(name, value)| Some((name.strip_prefix("extra_info.")?.to_owned(), value.clone())));
    let flat = Some(flat.collect::<Map<_, _>>()).filter(|fields| !fields.is_empty()).map(Value::Object);
    // Only a reward reads it, so text that is not JSON is passed on as text.
    let whole = record.get("extra_info")?.map(|extra| decoded(extra).map_or_else(|_| extra.clone(), Cow::into_owned));
    Ok(whole.or(flat).map(|extra| plain(extra).to_string()))
}

/// A list or struct that a writer stored as JSON in a string.
fn decoded(value: &Value) -> Result<Cow<'_, Value>> {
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

/// One that is finite as a float32. It may be a boolean, or spelt as a spreadsheet does.
fn number(value: &Value) -> Option<f64> {
    let spelt = |text: &str| match (text.to_lowercase().parse::<bool>(), text.split_once(',')) {
        (Ok(flag), _) => Some(flag.into()),
        // `1,000` may be one or a thousand.
        (_, Some((whole, fraction))) if fraction.len() != 3 || whole.trim_start_matches('-') == "0" => {
            format!("{whole}.{fraction}").parse().ok()
        }
        _ => text.parse().ok(),
    };
    let number = value.as_f64().or(value.as_bool().map(f64::from)).or_else(|| spelt(value.as_str()?.trim()));
    number.filter(|&number| (number as f32).is_finite())
}

fn whole(value: &Value) -> Option<u64> {
    value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as u64)
}

fn token_id(value: &Value) -> Option<u32> {
    whole(value)?.try_into().ok()
}

fn list<T>(
    record: Record,
    name: &str,
    expected: &str,
    convert: impl Fn(&Value) -> Option<T>,
) -> Result<Option<Vec<T>>> {
    let Some(value) = record.get(name)? else { return Ok(None) };
    let Value::Array(items) = &*decoded(value)? else { bail!("`{name}` is {}, not a list", brief(value)) };
    let convert =
        |item| convert(item).with_context(|| format!("`{name}` holds {}, which is not {expected}", brief(item)));
    items.iter().map(convert).collect::<Result<_>>().map(Some)
}

fn messages(prompt: &Value) -> Result<Vec<Message>> {
    let items = match (prompt, decoded(prompt)?.into_owned()) {
        (Value::String(question), Value::Array(items)) if !items.iter().all(Value::is_object) => {
            return Ok(vec![Message::user(question)]);
        }
        (_, Value::Array(items)) => items,
        (_, Value::Object(one)) if Record(&one).has("role")? && Record(&one).has("content")? => vec![one.into()],
        (Value::String(_) | Value::Number(_), _) => {
            ensure!(prompt != "", "it is empty");
            return Ok(vec![Message::user(text(prompt))]);
        }
        (other, _) => bail!("it is {}, not text or a list of messages", brief(other)),
    };
    ensure!(!items.is_empty(), "it is empty: there are no messages");
    let message = |(item, number): (Value, usize)| message(item).with_context(|| format!("message {number}"));
    items.into_iter().zip(1..).map(message).collect()
}

fn message(item: Value) -> Result<Message> {
    let Value::Object(fields) = &item else { bail!("it is {}, not a role and content", brief(&item)) };
    let field = |name: &str| Record(fields).get(name)?.with_context(|| format!("it has no `{name}`"));
    let as_text = |name: &str, value: &Value| {
        value.as_str().map(str::to_owned).with_context(|| format!("its `{name}` is {}, not text", brief(value)))
    };
    let content = match field("content")? {
        // As OpenAI's API has it.
        Value::Array(parts) if parts.iter().all(|part| part["type"] == "text") => {
            parts.iter().map(|part| as_text("content", &part["text"])).collect::<Result<_>>()?
        }
        content => as_text("content", content)?,
    };
    // A template would write `User` as it stands, or leave the message out.
    let role = as_text("role", field("role")?)?;
    let known = ["system", "user", "assistant", "tool"].into_iter().find(|known| same_name(known, &role));
    // Parquet gives every message all the fields that any has.
    let is_other =
        |(name, value): &(&String, &Value)| !value.is_null() && !same_name(name, "role") && !same_name(name, "content");
    let other = fields.iter().filter(is_other).map(|(name, value)| (name.clone(), plain(value.clone()))).collect();
    Ok(Message { role: known.map_or(role, Into::into), content, other })
}
