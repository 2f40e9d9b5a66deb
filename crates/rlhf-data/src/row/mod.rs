//! One row of data: verl's schema, and the columns of a stored trajectory.

pub(crate) mod origin;
mod transcript;

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::origin::Origin;
use self::transcript::Reader;
pub use self::transcript::Transcript;
use crate::message::{self, flattened};
use crate::record::{
    ANSWERS, EARLIER, PROMPT_JSON, Record, TEMPLATE_ARGS, TRUTH_JSON, brief, decoded, plain, refuse_media, text,
};
use crate::{Columns, Message, Shape, TemplateInputs, chat, dump};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Row {
    #[serde(skip)]
    pub origin: Origin,
    pub data_source: Option<String>,
    /// Empty only beside `prompt_ids` or `transcripts`.
    pub prompt: Vec<Message>,
    /// The same as a template sees it, if a message has more than a role and text: with parts, and without padding.
    pub chat: Option<Vec<Value>>,
    /// Whether the file has it as text, and not as messages.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_bare_prompt: bool,
    /// Whatever the column holds; see [`Row::tool_schemas`].
    pub tools: Option<Value>,
    /// Its own variables for the chat template.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template_args: Option<Map<String, Value>>,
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
    /// One for a demonstration, and two for a pair, the chosen first.
    pub transcripts: Vec<Transcript>,
    pub margin: Option<f64>,
    /// Whether it has KTO's `label: false`, which marks a response to avoid.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_undesirable: bool,
    /// Where an agent rewrote its history, the stored episode's other sequences, as ids.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Row>,
    /// All of them as the file has them, if they were asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Value>,
}

impl Row {
    pub fn has_response(&self) -> bool {
        self.response.is_some() || self.response_ids.is_some()
    }

    /// The prompt, for a template.
    pub fn messages(&self) -> Vec<Value> {
        self.chat.clone().unwrap_or_else(|| self.prompt.iter().map(Message::for_template).collect())
    }

    /// Its tools, if they are a list of objects, as a template takes them.
    pub fn tool_schemas(&self) -> Option<&[Value]> {
        self.tools.as_ref()?.as_array().map(Vec::as_slice).filter(|tools| tools.iter().all(Value::is_object))
    }

    pub fn template_inputs(&self) -> TemplateInputs<'_> {
        TemplateInputs { tools: self.tool_schemas(), args: self.template_args.as_ref() }
    }

    /// Puts it first, unless the row has a system message or is past the template. Says whether the row now has it.
    pub fn add_system_prompt(&mut self, text: &str) -> bool {
        if !self.transcripts.is_empty() {
            return self
                .transcripts
                .iter_mut()
                .filter_map(|each| (!each.add_system_prompt(text)).then_some(()))
                .count()
                == 0;
        }
        let own = self.prompt.iter().find(|message| message.role == "system");
        if own.is_some() || self.prompt_ids.is_some() || self.templated_prompt.is_some() {
            return own.is_some_and(|own| own.content == text);
        }
        let message = Message::new("system", text);
        self.chat.iter_mut().for_each(|chat| chat.insert(0, message.for_template()));
        self.prompt.insert(0, message);
        true
    }

    /// In the type that the file gives it: text, a number, a boolean, a list or a struct. Null if there is none.
    pub fn typed_truth(&self) -> Value {
        let typed = self.truth_json.as_ref().and_then(|json| serde_json::from_str(json).ok());
        typed.unwrap_or_else(|| self.ground_truth.clone().into())
    }

    /// The same with a number or a boolean as text.
    fn truth_as_json(&self) -> Value {
        match self.typed_truth() {
            nested @ (Value::Array(_) | Value::Object(_)) => nested,
            _ => self.ground_truth.clone().into(),
        }
    }

    pub fn extra_as_json(&self) -> Value {
        self.extra_info.as_ref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    /// As the file has them, or for a built-in task in verl's schema.
    pub fn all_columns(&self) -> Cow<'_, Map<String, Value>> {
        self.columns.as_ref().and_then(Value::as_object).map_or_else(|| Cow::Owned(self.to_json()), Cow::Borrowed)
    }

    /// In verl's schema, with any trajectory columns.
    pub fn to_json(&self) -> Map<String, Value> {
        let mut prompt = self.messages();
        for message in prompt.iter_mut().filter(|message| message["content"].is_array()) {
            message["content"] = flattened(&message["content"]).into();
        }
        let reward_model =
            json!({"style": self.style.as_deref().unwrap_or("rule"), "ground_truth": self.truth_as_json()});
        let mask =
            self.response_mask.as_ref().map(|mask| mask.iter().map(|&trained| u8::from(trained)).collect::<Vec<_>>());
        // By way of the shortest spelling, so that -0.1 stays -0.1.
        let short =
            |values: &Vec<f32>| values.iter().map(|value| value.to_string().parse::<f64>().ok()).collect::<Vec<_>>();
        let columns = [
            ("data_source", json!(self.data_source)),
            ("prompt", json!((!prompt.is_empty()).then_some(prompt))),
            ("tools", json!(self.tools)),
            (TEMPLATE_ARGS, json!(self.template_args)),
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
            ("transcripts", json!((!self.transcripts.is_empty()).then_some(&self.transcripts))),
            ("margin", json!(self.margin)),
            (EARLIER, self.earlier_as_json().unwrap_or_default()),
        ];
        columns.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.into(), value)).collect()
    }

    pub(crate) fn earlier_as_json(&self) -> Option<Value> {
        (!self.earlier.is_empty()).then(|| self.earlier.iter().map(Self::to_json).collect())
    }

    pub(crate) fn parse(record: &Map<String, Value>, origin: Origin, columns: &Columns) -> Result<Self> {
        let is_dump = dump::is_dump(Record(record), &columns.prompt)?;
        let renamed = is_dump.then(|| dump::as_trajectory(record.clone(), &columns.prompt)).transpose()?;
        let record = Record(renamed.as_ref().unwrap_or(record));
        let is_padded = origin.source.is_padded;
        refuse_media(record)?;
        let named = |name: &str| anyhow::Ok(record.get(name)?.map(text));
        let mut row = Self {
            origin,
            data_source: record.at_path(&columns.data_source)?.filter(|name| !name.is_null()).as_ref().map(text),
            template_args: template_args(record, is_padded).with_context(|| format!("`{TEMPLATE_ARGS}`"))?,
            is_undesirable: columns.shape != Some(Shape::Prompts) && is_undesirable(record)?,
            tools: record.get("tools")?.map(|tools| message::tools(tools, is_padded)).transpose().context("`tools`")?,
            templated_prompt: named("templated_prompt")?,
            ability: named("ability")?,
            extra_info: extra_info(record)?,
            uid: named("uid")?,
            prompt_ids: list(record, "prompt_ids", "a token id", token_id)?,
            columns: columns.keeps_all.then(|| plain(record.0.clone().into())),
            ..Self::default()
        };
        ensure!(row.prompt_ids.as_ref().is_none_or(|ids| !ids.is_empty()), "`prompt_ids` is empty");
        let found = if is_dump { Shape::Prompts } else { Shape::of(record)? };
        let has_prompt = row.prompt_ids.is_some() || columns.prompt_column(record)?.is_some();
        let is_trajectory = has_prompt && (record.has("response")? || record.has("response_ids")?);
        match (columns.shape, found) {
            (_, Shape::Demonstrations) if columns.takes_demonstrations && !has_prompt && !columns.ignores_responses => {
                row.read_demonstration_or_prompt(record, columns, is_padded)?
            }
            (Some(Shape::Prompts), _) | (None, Shape::Prompts) => row.read_as_prompt(record, columns, is_padded)?,
            (Some(Shape::Demonstrations), Shape::Prompts) if is_trajectory => {
                row.read_as_prompt(record, columns, is_padded)?
            }
            (Some(wanted), _) if wanted != found => bail!("{}; it has {}", found.advice(), record.names()),
            // It could be given to `rlhf train` too, for which the other columns may hold anything.
            (None, _) if has_prompt && row.read_as_prompt(record, columns, is_padded).is_ok() => {
                _ = row.read_transcripts(record, columns, found)
            }
            _ => row.read_transcripts(record, columns, found)?,
        }
        Ok(row)
    }

    fn read_as_prompt(&mut self, record: Record, columns: &Columns, is_padded: bool) -> Result<()> {
        self.read_prompt(record, columns, is_padded)?;
        self.read_answer(record, columns)?;
        let is_trajectory = record.has_any(&["response_ids", "reward", "uid", "rollout_log_probs"])?;
        if columns.reads_responses() && (is_trajectory || !columns.samples_responses) {
            self.read_response(record)?;
        }
        Ok(())
    }

    /// A chat that ends with no answer is a prompt.
    fn read_demonstration_or_prompt(&mut self, record: Record, columns: &Columns, is_padded: bool) -> Result<()> {
        let chat = Reader { record, prompt: None, is_padded }.conversation()?;
        if chat.is_some_and(|chat| chat.last().is_some_and(|last| last["role"] != "assistant")) {
            return self.read_as_prompt(record, columns, is_padded);
        }
        self.read_transcripts(record, columns, Shape::Demonstrations)
    }

    fn read_transcripts(&mut self, record: Record, columns: &Columns, shape: Shape) -> Result<()> {
        let reader = Reader { record, prompt: columns.prompt_column(record)?, is_padded: self.origin.source.is_padded };
        if shape == Shape::Demonstrations {
            self.transcripts = vec![reader.demonstration()?];
            return Ok(());
        }
        let margin = |margin: &Value| {
            number(margin).with_context(|| format!("`margin` is {}, not a finite number", brief(margin)))
        };
        self.margin = record.number("margin")?.map(margin).transpose()?;
        self.transcripts = reader.pair()?.into();
        Ok(())
    }

    fn read_prompt(&mut self, record: Record, columns: &Columns, is_padded: bool) -> Result<()> {
        let name = columns.prompt_column(record)?;
        let reader = Reader { record, prompt: name, is_padded };
        let read = |name: &str, prompt| message::messages(prompt, is_padded).with_context(|| format!("`{name}`"));
        let mut messages = match (name, name.map(|name| record.get(name)).transpose()?.flatten()) {
            (Some(name), Some(prompt)) => {
                let messages = read(name, prompt)?;
                self.is_bare_prompt = !prompt.is_array() && messages[0].0.content == text(prompt);
                // Where the user's code reads the columns, `input` may well be a test's, and not the model's to see.
                let takes_input = self.is_bare_prompt && (name == "instruction" || !columns.keeps_all);
                if takes_input && self.templated_prompt.is_none() {
                    message::messages(&json!([Message::user(reader.with_input(text(prompt))?)]), false)?
                } else {
                    messages
                }
            }
            _ if self.prompt_ids.is_some() => return Ok(()),
            (None, _) if !columns.needs_prompt => {
                self.prompt = vec![Message::user("")];
                return Ok(());
            }
            (Some(name), None) => {
                bail!("the prompt is missing: `{name}` is null or empty; fill it in, or remove the row")
            }
            (None, _) => message::messages(&other_prompt(&reader, columns)?.into(), false)?,
        };
        let first = reader.with_system(vec![messages[0].1.clone()])?;
        if first.len() > 1 && self.templated_prompt.is_none() {
            messages.insert(0, (Message::new("system", flattened(&first[0]["content"])), first[0].clone()));
        }
        // Stored trajectories have each role and text, and beside them the whole. If those were edited since, they win.
        if let Some(whole) = record.get(PROMPT_JSON)?.and_then(|json| read(PROMPT_JSON, json).ok()) {
            let texts = |(message, _): &(Message, Value)| (message.role.clone(), message.content.clone());
            if whole.iter().map(texts).eq(messages.iter().map(texts)) {
                messages = whole;
            }
        }
        let is_plain = messages.iter().all(|(message, seen)| {
            message.other.is_empty() && seen["content"].is_string() && seen["tool_calls"].is_null()
        });
        let chat;
        (self.prompt, chat) = messages.into_iter().unzip();
        self.chat = (!is_plain).then_some(chat);
        Ok(())
    }

    fn read_answer(&mut self, record: Record, columns: &Columns) -> Result<()> {
        let model = record.get("reward_model")?.map(decoded).transpose().context("`reward_model`")?;
        let nested = |name: &str| {
            model.as_ref().and_then(|model| model.as_object()).map_or(Ok(None), |fields| Record(fields).get(name))
        };
        self.style = nested("style")?.or(record.get("reward_model.style")?).map(text);
        let named = columns.answer.as_ref().map(|name| record.at_path(name)).transpose()?.flatten();
        let truth = match (&columns.answer, &named) {
            (_, Some(named)) => Some(named).filter(|named| !named.is_null()),
            // A stored trajectory has its answer in the usual place, whatever it was called before.
            (Some(name), None) if self.prompt_ids.is_none() && self.templated_prompt.is_none() => {
                bail!("there is no `{name}` column, only {}; data.answer_key names the answer's column", record.names())
            }
            _ => {
                let mut truth = nested("ground_truth")?;
                for name in ANSWERS {
                    truth = truth.map_or_else(|| record.get(name), |truth| Ok(Some(truth)))?;
                }
                truth
            }
        };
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
            Some(nested @ (Value::Array(_) | Value::Object(_))) => bail!(
                "`response` is {}, not text; if the rows are only prompts, set data.ignore_responses=true",
                brief(nested)
            ),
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
        let sequence = |item: &Value| {
            let row = Self::parse(item.as_object()?, self.origin.clone(), &Columns::default()).ok()?;
            (row.has_response() && row.earlier.is_empty()).then_some(row)
        };
        self.earlier = list(record, EARLIER, "a prompt and a response", sequence)?.unwrap_or_default();
        Ok(())
    }
}

/// The prompt of a row that has no column for one: a chat or an instruction that awaits its answer.
fn other_prompt(reader: &Reader, columns: &Columns) -> Result<Vec<Value>> {
    let shape = Shape::of(reader.record)?;
    let is_named = columns.prompt != Columns::default().prompt;
    if !is_named && let Some(mut messages) = reader.conversation()? {
        if columns.ignores_responses {
            messages.pop_if(|last| last["role"] == "assistant");
        }
        if messages.last().is_some_and(|last| last["role"] != "assistant") {
            return Ok(messages);
        }
    }
    let is_answered = shape == Shape::Pairs || reader.record.has_any(&["output", "completion", "response"])?;
    if !is_named
        && (columns.ignores_responses || !is_answered)
        && let Some(messages) = reader.alpaca()?
    {
        return Ok(messages);
    }
    bail!(
        "there is no `{}` column, only {}; each row must be one prompt, and data.prompt_key names its column{}",
        columns.prompt,
        reader.record.names(),
        if shape == Shape::Prompts { String::new() } else { format!(". As they are, {}", shape.advice()) }
    )
}

fn template_args(record: Record, is_padded: bool) -> Result<Option<Map<String, Value>>> {
    let Some(given) = record.get(TEMPLATE_ARGS)?.filter(|given| *given != "") else { return Ok(None) };
    let args = plain(decoded(given)?.into_owned());
    let args = if is_padded && !given.is_string() { message::without_nulls(args) } else { args };
    let Value::Object(args) = args else { bail!("it is {}, not an object", brief(given)) };
    chat::require_variables(&args)?;
    Ok((!args.is_empty()).then_some(args))
}

/// A `label` beside anything but a response is a class, as in a set of reviews.
fn is_undesirable(record: Record) -> Result<bool> {
    let Some(label) = record.get("label")? else { return Ok(false) };
    Ok(*label == false && !record.has_any(&["text", "chosen"])?
        || (record.has("completion")? && number(label) == Some(0.0)))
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
