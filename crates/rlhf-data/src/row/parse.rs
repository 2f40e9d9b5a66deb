//! Interprets a file's record as a [`Row`]: a prompt with its ground truth and any stored response, a demonstration, or
//! a preference pair.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::Row;
use super::origin::Origin;
use super::transcript::TranscriptReader;
use super::values::{finite_number, list_column, log_prob, mask_flag, number_column, token_id};
use crate::columns::ColumnOptions;
use crate::message::{Message, ParsedMessage, content_text, drop_null_fields, parse_messages, parse_tools};
use crate::record::{
    ANSWER_COLUMNS, EARLIER_SEQUENCES, POLICY_TURNS, PROMPT_JSON, Record, TEMPLATE_ARGS, TRUTH_JSON, nan_to_null,
    parse_embedded_json, preview, reject_media, to_text,
};
use crate::row_kind::RowKind;
use crate::{chat, verl_dump};

impl Row {
    pub(crate) fn parse(fields: &Map<String, Value>, origin: Origin, columns: &ColumnOptions) -> Result<Self> {
        let is_dump = verl_dump::is_dump(Record(fields), &columns.prompt)?;
        let converted;
        let record = if is_dump {
            converted = verl_dump::as_trajectory(fields.clone(), &columns.prompt)?;
            Record(&converted)
        } else {
            Record(fields)
        };
        reject_media(record)?;
        let mut row = Self::from_common_columns(record, origin, columns)?;

        let found = if is_dump { RowKind::Prompts } else { RowKind::of(record)? };
        let has_prompt = row.prompt_ids.is_some() || columns.prompt_column(record)?.is_some();
        let is_trajectory = has_prompt && (record.has("response")? || record.has("response_ids")?);
        match (columns.shape, found) {
            (_, RowKind::Demonstrations)
                if columns.takes_demonstrations && !has_prompt && !columns.ignores_responses =>
            {
                row.read_demonstration_or_prompt(record, columns)?
            }
            (Some(RowKind::Prompts), _) | (None, RowKind::Prompts) => row.read_as_prompt(record, columns)?,
            (Some(RowKind::Demonstrations), RowKind::Prompts) if is_trajectory => {
                row.read_as_prompt(record, columns)?
            }
            (Some(wanted), _) if wanted != found => bail!("{}; it has {}", found.advice(), record.column_list()),
            // The row is valid for `rlhf train`, which ignores the other columns, so errors in them do not count.
            (None, _) if has_prompt && row.read_as_prompt(record, columns).is_ok() => {
                _ = row.read_transcripts(record, columns, found)
            }
            _ => row.read_transcripts(record, columns, found)?,
        }
        Ok(row)
    }

    /// Reads the columns that every kind of row may have.
    fn from_common_columns(record: Record, origin: Origin, columns: &ColumnOptions) -> Result<Self> {
        let is_padded = origin.source.is_padded;
        let text_column = |name: &str| anyhow::Ok(record.get(name)?.map(to_text));
        let row = Self {
            origin,
            data_source: record.at_path(&columns.data_source)?.filter(|name| !name.is_null()).as_ref().map(to_text),
            template_args: template_args(record, is_padded).with_context(|| format!("`{TEMPLATE_ARGS}`"))?,
            is_undesirable: columns.shape != Some(RowKind::Prompts) && is_undesirable(record)?,
            tools: record.get("tools")?.map(|tools| parse_tools(tools, is_padded)).transpose().context("`tools`")?,
            templated_prompt: text_column("templated_prompt")?,
            ability: text_column("ability")?,
            extra_info: extra_info(record)?,
            uid: text_column("uid")?,
            prompt_ids: list_column(record, "prompt_ids", "a token id", token_id)?,
            columns: columns.keeps_all.then(|| nan_to_null(record.0.clone().into())),
            ..Self::default()
        };
        ensure!(row.prompt_ids.as_ref().is_none_or(|ids| !ids.is_empty()), "`prompt_ids` is empty");
        Ok(row)
    }

    fn reader<'a>(&self, record: Record<'a>, prompt_column: Option<&'a str>) -> TranscriptReader<'a> {
        TranscriptReader { record, prompt_column, is_padded: self.origin.source.is_padded }
    }

    fn read_as_prompt(&mut self, record: Record, columns: &ColumnOptions) -> Result<()> {
        self.read_prompt(record, columns)?;
        self.read_ground_truth(record, columns)?;
        let is_trajectory = record.has_any(&["response_ids", "reward", "uid", "rollout_log_probs"])?;
        if columns.reads_responses() && (is_trajectory || !columns.samples_responses) {
            self.read_response(record)?;
        }
        Ok(())
    }

    /// Reads a demonstration. A chat that does not end with the assistant's turn is read as a prompt instead.
    fn read_demonstration_or_prompt(&mut self, record: Record, columns: &ColumnOptions) -> Result<()> {
        if let Some(chat) = self.reader(record, None).conversation()?
            && awaits_response(&chat)
        {
            return self.read_as_prompt(record, columns);
        }
        self.read_transcripts(record, columns, RowKind::Demonstrations)
    }

    fn read_transcripts(&mut self, record: Record, columns: &ColumnOptions, kind: RowKind) -> Result<()> {
        let reader = self.reader(record, columns.prompt_column(record)?);
        if kind == RowKind::Demonstrations {
            self.transcripts = vec![reader.demonstration()?];
        } else {
            self.margin = number_column(record, "margin")?;
            self.transcripts = reader.pair()?.into();
        }
        Ok(())
    }

    fn read_prompt(&mut self, record: Record, columns: &ColumnOptions) -> Result<()> {
        let column = columns.prompt_column(record)?;
        let reader = self.reader(record, column);
        let value = match column {
            Some(column) => record.get(column)?,
            None => None,
        };
        let mut messages = match (column, value) {
            (Some(column), Some(value)) => self.read_prompt_column(&reader, column, value, columns)?,
            _ if self.prompt_ids.is_some() => return Ok(()),
            (None, _) if !columns.needs_prompt => {
                self.prompt = vec![Message::user("")];
                return Ok(());
            }
            (Some(column), None) => {
                bail!("the prompt is missing: `{column}` is null or empty; fill it in, or remove the row")
            }
            (None, _) => parse_messages(&prompt_from_other_columns(&reader, columns)?.into(), false)?,
        };

        let mut opening = reader.with_system(vec![messages[0].template_json.clone()])?;
        let adds_system_prompt = opening.len() > 1;
        if adds_system_prompt && self.templated_prompt.is_none() {
            let template_json = opening.swap_remove(0);
            let message = Message::new("system", content_text(&template_json["content"]));
            messages.insert(0, ParsedMessage { message, template_json });
        }
        // A stored trajectory also has its full messages. They are used unless `prompt` has been edited since.
        if let Some(json) = record.get(PROMPT_JSON)?
            && let Ok(full) = parse_messages(json, reader.is_padded)
            && full.iter().map(role_and_text).eq(messages.iter().map(role_and_text))
        {
            messages = full;
        }

        let is_plain = messages.iter().all(|ParsedMessage { message, template_json }| {
            message.other.is_empty() && template_json["content"].is_string() && template_json["tool_calls"].is_null()
        });
        let (prompt, chat) = messages.into_iter().map(|parsed| (parsed.message, parsed.template_json)).unzip();
        self.prompt = prompt;
        self.chat = if is_plain { None } else { Some(chat) };
        Ok(())
    }

    /// Parses the value of the prompt's column. A plain-text prompt gets the row's `input` appended, as in Alpaca.
    fn read_prompt_column(
        &mut self,
        reader: &TranscriptReader,
        column: &str,
        value: &Value,
        columns: &ColumnOptions,
    ) -> Result<Vec<ParsedMessage>> {
        let messages = parse_messages(value, reader.is_padded).with_context(|| format!("`{column}`"))?;
        self.is_bare_prompt = !value.is_array() && messages[0].message.content == to_text(value);
        // If the user's code reads the columns, `input` may be a test case's input, which the model must not see.
        let appends_input = self.is_bare_prompt && (column == "instruction" || !columns.keeps_all);
        if appends_input && self.templated_prompt.is_none() {
            return parse_messages(&json!([Message::user(reader.with_input(to_text(value))?)]), false);
        }
        Ok(messages)
    }

    fn read_ground_truth(&mut self, record: Record, columns: &ColumnOptions) -> Result<()> {
        let reward_model =
            record.get("reward_model")?.map(parse_embedded_json).transpose().context("`reward_model`")?;
        let reward_model_field = |name: &str| match reward_model.as_deref() {
            Some(Value::Object(fields)) => Record(fields).get(name),
            _ => Ok(None),
        };
        self.style = reward_model_field("style")?.or(record.get("reward_model.style")?).map(to_text);
        let chosen = match &columns.answer {
            Some(path) => record.at_path(path)?,
            None => None,
        };
        let truth = match (&columns.answer, &chosen) {
            (_, Some(chosen)) => Some(chosen).filter(|value| !value.is_null()),
            // Only a stored trajectory may lack the named column, because it keeps its answer in the default one.
            (Some(name), None) if self.needs_chat_template() => {
                bail!(
                    "there is no `{name}` column, only {}; data.answer_key names the answer's column",
                    record.column_list()
                )
            }
            _ => {
                let mut truth = reward_model_field("ground_truth")?;
                for name in ANSWER_COLUMNS {
                    if truth.is_none() {
                        truth = record.get(name)?;
                    }
                }
                truth
            }
        };
        self.ground_truth = truth.map(to_text);
        // A Parquet column has one type, so a stored trajectory keeps the text and the typed value in separate columns.
        // The typed value is used unless the text has been edited since.
        let stored = record.get(TRUTH_JSON)?.and_then(|json| serde_json::from_str(json.as_str()?).ok());
        let typed = stored.filter(|stored| Some(to_text(stored)) == self.ground_truth).or_else(|| truth.cloned());
        self.truth_json = typed.filter(|typed| !typed.is_string()).map(|typed| nan_to_null(typed).to_string());
        Ok(())
    }

    fn read_response(&mut self, record: Record) -> Result<()> {
        self.response = match record.get("response")? {
            Some(nested @ (Value::Array(_) | Value::Object(_))) => bail!(
                "`response` is {}, not text; if the rows are only prompts, set data.ignore_responses=true",
                preview(nested)
            ),
            response => response.map(to_text),
        };
        self.response_ids = list_column(record, "response_ids", "a token id", token_id)?;
        if !self.has_response() {
            // Without a response, the other trajectory columns are unused and may hold anything.
            return Ok(());
        }
        self.response_mask = list_column(record, "response_mask", "0 or 1", mask_flag)?;
        self.rollout_log_probs =
            list_column(record, "rollout_log_probs", "a log-probability: finite, and at most 0", log_prob)?;
        self.reward = number_column(record, "reward")?;
        let parse_turn = |item: &Value| serde_json::from_value(item.clone()).ok();
        self.turns =
            list_column(record, POLICY_TURNS, "a turn with a `start` and an `end`", parse_turn)?.unwrap_or_default();
        let parse_sequence = |item: &Value| {
            let row = Self::parse(item.as_object()?, self.origin.clone(), &ColumnOptions::default()).ok()?;
            (row.has_response() && row.earlier.is_empty()).then_some(row)
        };
        self.earlier =
            list_column(record, EARLIER_SEQUENCES, "a prompt and a response", parse_sequence)?.unwrap_or_default();
        Ok(())
    }
}

fn role_and_text(parsed: &ParsedMessage) -> (&str, &str) {
    (&parsed.message.role, &parsed.message.content)
}

fn awaits_response(chat: &[Value]) -> bool {
    chat.last().is_some_and(|last| last["role"] != "assistant")
}

/// Builds the prompt of a row without a prompt column, from a chat or an instruction that has no response yet.
fn prompt_from_other_columns(reader: &TranscriptReader, columns: &ColumnOptions) -> Result<Vec<Value>> {
    let kind = RowKind::of(reader.record)?;
    let uses_default_column = columns.prompt == ColumnOptions::default().prompt;
    if uses_default_column && let Some(mut messages) = reader.conversation()? {
        if columns.ignores_responses {
            messages.pop_if(|last| last["role"] == "assistant");
        }
        if awaits_response(&messages) {
            return Ok(messages);
        }
    }
    let has_response = kind == RowKind::Pairs || reader.record.has_any(&["output", "completion", "response"])?;
    if uses_default_column
        && (columns.ignores_responses || !has_response)
        && let Some(messages) = reader.alpaca_prompt()?
    {
        return Ok(messages);
    }
    bail!(
        "there is no `{}` column, only {}; each row must be one prompt, and data.prompt_key names its column{}",
        columns.prompt,
        reader.record.column_list(),
        if kind == RowKind::Prompts { String::new() } else { format!(". As they are, {}", kind.advice()) }
    )
}

fn template_args(record: Record, is_padded: bool) -> Result<Option<Map<String, Value>>> {
    let Some(given) = record.get(TEMPLATE_ARGS)?.filter(|given| *given != "") else { return Ok(None) };
    let mut args = nan_to_null(parse_embedded_json(given)?.into_owned());
    if is_padded && !given.is_string() {
        args = drop_null_fields(args);
    }
    let Value::Object(args) = args else { bail!("it is {}, not an object", preview(given)) };
    chat::check_template_kwargs(&args)?;
    Ok((!args.is_empty()).then_some(args))
}

/// Returns whether the row has KTO's negative label. Beside `text` or `chosen`, a `label` is a class instead, as in a
/// dataset of reviews.
fn is_undesirable(record: Record) -> Result<bool> {
    let Some(label) = record.get("label")? else { return Ok(false) };
    if *label == false && !record.has_any(&["text", "chosen"])? {
        return Ok(true);
    }
    Ok(record.has("completion")? && finite_number(label) == Some(0.0))
}

/// Returns `extra_info` as JSON text. If there is no such column, it is rebuilt from the `extra_info.NAME` columns into
/// which pandas flattens it.
fn extra_info(record: Record) -> Result<Option<String>> {
    if let Some(value) = record.get("extra_info")? {
        // Only rewards read this column, so text that is not valid JSON is passed on as text.
        let value = parse_embedded_json(value).map_or_else(|_| value.clone(), Cow::into_owned);
        return Ok(Some(nan_to_null(value).to_string()));
    }
    let mut fields = Map::new();
    for (column, value) in record.0 {
        if let Some(name) = column.strip_prefix("extra_info.") {
            fields.insert(name.into(), value.clone());
        }
    }
    Ok((!fields.is_empty()).then(|| nan_to_null(fields.into()).to_string()))
}
