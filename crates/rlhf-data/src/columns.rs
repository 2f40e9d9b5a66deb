//! Decides which of a file's columns are read, and what each one is used for.

use anyhow::{Result, bail};
use serde_json::Value;

use crate::record::{
    ANSWER_COLUMNS, CHAT_COLUMNS, EARLIER_SEQUENCES, INPUT_COLUMNS, MEDIA_COLUMNS, POLICY_TURNS, PROMPT_JSON, Record,
    SYSTEM_COLUMNS, TEMPLATE_ARGS, TRUTH_JSON, parse_embedded_json, same_name,
};
use crate::row_kind::{RowKind, TRANSCRIPT_COLUMNS};
use crate::verl_dump;

/// The columns that hold the prompt if there is no `prompt` column.
const PROMPT_ALIASES: [&str; 2] = ["question", "problem"];
const ALWAYS_READ: [&str; 11] = [
    SYSTEM_COLUMNS[0],
    SYSTEM_COLUMNS[1],
    TEMPLATE_ARGS,
    "ability",
    "reward_model.style",
    "extra_info",
    "prompt_ids",
    "templated_prompt",
    "uid",
    PROMPT_JSON,
    TRUTH_JSON,
];
const RESPONSE_COLUMNS: [&str; 7] =
    ["response", "response_ids", "reward", "response_mask", "rollout_log_probs", EARLIER_SEQUENCES, POLICY_TURNS];
const VERL_DUMP_COLUMNS: [&str; 5] = ["input", "output", "gts", "score", "step"];

/// What a parsed row turned out to contain, which decides the columns that it used.
#[derive(Clone, Copy)]
pub(crate) struct RowContents {
    pub has_tools: bool,
    pub has_response: bool,
    pub has_transcripts: bool,
}

/// Options that control how a record's columns become a row.
#[derive(Clone, Debug)]
pub struct ColumnOptions {
    /// The name of the prompt's column.
    pub prompt: String,
    /// The name or dotted path of the data source's column.
    pub data_source: String,
    /// The name or dotted path of the ground truth's column. If it is `None`, the usual names are tried.
    pub answer: Option<String>,
    /// Whether to read only the prompts, even if the rows have responses.
    pub ignores_responses: bool,
    /// Whether the run samples its own responses. If so, a `response` column is ignored unless the row has other
    /// trajectory columns.
    pub samples_responses: bool,
    /// Whether a finished chat, or an instruction with an output, is accepted as a prompt with a stored response.
    pub takes_demonstrations: bool,
    /// Whether each row keeps all of its columns, for the user's code to read.
    pub keeps_all: bool,
    /// Whether a row must have a prompt. An agent or an environment can write its own.
    pub needs_prompt: bool,
    /// The required kind of row. If it is `None`, each row's kind is inferred from its columns.
    pub shape: Option<RowKind>,
}

impl Default for ColumnOptions {
    fn default() -> Self {
        Self {
            prompt: "prompt".into(),
            data_source: "data_source".into(),
            answer: None,
            ignores_responses: false,
            samples_responses: false,
            takes_demonstrations: false,
            keeps_all: false,
            needs_prompt: true,
            shape: Some(RowKind::Prompts),
        }
    }
}

impl ColumnOptions {
    /// Returns whether any row could use `column`, given the names of `all` of the file's columns.
    pub(crate) fn is_read(&self, column: &str, all: &[&str]) -> bool {
        let is_one_of = |names: &[&str]| names.iter().any(|name| same_name(column, name));
        let prompt_names = || [&*self.prompt, "prompt_ids"].into_iter().chain(PROMPT_ALIASES);
        let has_prompt = all.iter().any(|column| prompt_names().any(|name| same_name(column, name)));
        let may_have_transcripts = self.shape != Some(RowKind::Prompts) || !has_prompt;
        is_one_of(&[&self.prompt, &self.data_source, "reward_model", "tools", "instruction"])
            || is_one_of(&PROMPT_ALIASES)
            || is_one_of(&ANSWER_COLUMNS)
            || is_one_of(&ALWAYS_READ)
            || is_one_of(&RESPONSE_COLUMNS)
            || is_one_of(&VERL_DUMP_COLUMNS)
            || is_one_of(&MEDIA_COLUMNS)
            || (may_have_transcripts && is_one_of(&TRANSCRIPT_COLUMNS))
            || (all.contains(&"instruction") && is_one_of(&INPUT_COLUMNS))
            || column.starts_with("extra_info.")
            || self.holds_answer(column)
            || contains_path(column, &self.data_source)
    }

    /// Returns whether a prompt could come from `column`.
    pub(crate) fn gives_prompt(&self, column: &str) -> bool {
        let others = ["prompt_ids", "input", "messages", "conversations", "instruction", "text", "chosen"];
        [&*self.prompt].iter().chain(&others).chain(&PROMPT_ALIASES).any(|name| same_name(column, name))
    }

    pub(crate) fn is_answer(&self, column: &str) -> bool {
        ANSWER_COLUMNS.into_iter().chain(self.answer.as_deref()).any(|name| same_name(column, name))
    }

    /// Returns whether `column` is the one that the user named as the answer, or the struct that contains it.
    fn holds_answer(&self, column: &str) -> bool {
        self.answer.as_ref().is_some_and(|path| contains_path(column, path))
    }

    /// Returns whether stored responses are read. A `response` column that was named as the answer is not a response.
    pub(crate) fn reads_responses(&self) -> bool {
        !self.ignores_responses && !self.holds_answer("response")
    }

    /// Finds the record's prompt column, and returns its name as the file spells it.
    pub(crate) fn prompt_column<'a>(&self, record: Record<'a>) -> Result<Option<&'a str>> {
        let column = |name: &str| anyhow::Ok(record.column(name)?.map(|(name, _)| name.as_str()));
        match column(&self.prompt)? {
            None if self.prompt == "prompt" => match [column(PROMPT_ALIASES[0])?, column(PROMPT_ALIASES[1])?] {
                [Some(a), Some(b)] => bail!("both `{a}` and `{b}` could be the prompt; choose with data.prompt_key"),
                [first, second] => Ok(first.or(second)),
            },
            named => Ok(named),
        }
    }

    /// Returns the name of each of a record's columns, and whether its row used that column.
    pub(crate) fn column_usage<'a>(&self, record: Record<'a>, row: RowContents) -> Result<Vec<(&'a str, bool)>> {
        let mut used: Vec<&str> = ALWAYS_READ.to_vec();
        used.push(&self.data_source);
        let mut is_chat = false;
        if let Some(prompt) = self.prompt_column(record)? {
            used.push(prompt);
            is_chat = record.get(prompt)?.is_some_and(Value::is_array);
        } else {
            used.extend(CHAT_COLUMNS);
            used.push("instruction");
        }
        let input_columns = record.input_columns()?;
        if !is_chat {
            used.extend(input_columns);
        }
        if row.has_tools {
            used.push("tools");
        }
        if row.has_response {
            used.extend(RESPONSE_COLUMNS);
        }
        if row.has_transcripts {
            used.extend(TRANSCRIPT_COLUMNS);
        }
        if verl_dump::is_dump(record, &self.prompt)? {
            used.extend(VERL_DUMP_COLUMNS);
        } else if !record.0.keys().any(|column| self.holds_answer(column)) {
            used.extend(default_answer_column(record)?);
        }
        let is_used = |column: &str| {
            used.iter().any(|name| same_name(column, name))
                || self.holds_answer(column)
                || column.starts_with("extra_info.")
        };
        Ok(record.0.keys().map(|column| (column.as_str(), is_used(column))).collect())
    }
}

/// Returns the column that provides the ground truth when the user names none.
fn default_answer_column(record: Record) -> Result<Option<&'static str>> {
    let reward_model = record.get("reward_model")?.map(parse_embedded_json).transpose()?;
    if let Some(Value::Object(fields)) = reward_model.as_deref()
        && Record(fields).get("ground_truth")?.is_some()
    {
        return Ok(Some("reward_model"));
    }
    Ok(ANSWER_COLUMNS.into_iter().find(|name| record.get(name).is_ok_and(|value| value.is_some())))
}

/// Returns whether `column` is the one that a dotted path names, or the struct in which that path starts.
fn contains_path(column: &str, path: &str) -> bool {
    same_name(column, path) || path.split('.').next().is_some_and(|first| same_name(column, first))
}
