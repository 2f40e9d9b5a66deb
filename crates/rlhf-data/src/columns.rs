//! Which columns mean something.

use anyhow::{Result, bail};

use crate::dump;
use crate::record::{
    ANSWERS, CONVERSATIONS, EARLIER, INPUTS, MEDIA, PROMPT_JSON, Record, SYSTEM, TEMPLATE_ARGS, TRUTH_JSON, decoded,
    same_name,
};
use crate::shape::{self, Shape};

/// What stands for `prompt` where there is no such column.
const QUESTIONS: [&str; 2] = ["question", "problem"];
const ALWAYS: [&str; 11] = [
    SYSTEM[0],
    SYSTEM[1],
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
const OF_RESPONSES: [&str; 6] = ["response", "response_ids", "reward", "response_mask", "rollout_log_probs", EARLIER];
const OF_DUMPS: [&str; 5] = ["input", "output", "gts", "score", "step"];

/// What a user can choose of the columns.
#[derive(Clone, Debug)]
pub struct Columns {
    pub prompt: String,
    pub data_source: String,
    /// In place of the usual ones.
    pub answer: Option<String>,
    /// Whether the rows are prompts, even if they have responses.
    pub ignores_responses: bool,
    /// Whether a bare `response` is left unread, since the run is to sample its own.
    pub samples_responses: bool,
    /// Whether whole chats and instructions with outputs are taken as stored responses, where prompts are wanted.
    pub takes_demonstrations: bool,
    /// Whether each row keeps all its columns, for users' code.
    pub keeps_all: bool,
    /// An agent or an environment can write its own.
    pub needs_prompt: bool,
    /// What the rows must be. `None` goes by their columns.
    pub shape: Option<Shape>,
}

impl Default for Columns {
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
            shape: Some(Shape::Prompts),
        }
    }
}

impl Columns {
    /// Whether any row could have a use for one of `all` of a file's columns.
    pub(crate) fn is_read(&self, column: &str, all: &[&str]) -> bool {
        let prompts = || [&*self.prompt, "prompt_ids"].into_iter().chain(QUESTIONS);
        let has_prompt = all.iter().any(|column| prompts().any(|name| same_name(column, name)));
        let named = [&*self.prompt, &self.data_source, "reward_model", "tools"].into_iter().chain(QUESTIONS);
        let transcripts = shape::COLUMNS.into_iter().filter(|_| self.shape != Some(Shape::Prompts) || !has_prompt);
        let transcripts =
            transcripts.chain(INPUTS.into_iter().filter(|_| all.contains(&"instruction"))).chain(["instruction"]);
        let mut known =
            named.chain(transcripts).chain(ANSWERS).chain(ALWAYS).chain(OF_RESPONSES).chain(OF_DUMPS).chain(MEDIA);
        known.any(|name| same_name(column, name))
            || column.starts_with("extra_info.")
            || self.holds_answer(column)
            || holds(column, &self.data_source)
    }

    pub(crate) fn gives_prompt(&self, column: &str) -> bool {
        let others = ["prompt_ids", "input", "messages", "conversations", "instruction", "text", "chosen"];
        [&*self.prompt].iter().chain(&others).chain(&QUESTIONS).any(|name| same_name(column, name))
    }

    pub(crate) fn is_answer(&self, column: &str) -> bool {
        ANSWERS.into_iter().chain(self.answer.as_deref()).any(|name| same_name(column, name))
    }

    /// Whether it is the column that was named for the answer, or the struct that has that field.
    fn holds_answer(&self, column: &str) -> bool {
        self.answer.as_ref().is_some_and(|path| holds(column, path))
    }

    /// A `response` that is named as the answer is no stored one.
    pub(crate) fn reads_responses(&self) -> bool {
        !self.ignores_responses && !self.holds_answer("response")
    }

    pub(crate) fn prompt_column<'a>(&self, record: Record<'a>) -> Result<Option<&'a str>> {
        let column = |name: &str| anyhow::Ok(record.column(name)?.map(|(name, _)| name.as_str()));
        match column(&self.prompt)? {
            None if self.prompt == "prompt" => match [column(QUESTIONS[0])?, column(QUESTIONS[1])?] {
                [Some(a), Some(b)] => bail!("both `{a}` and `{b}` could be the prompt; choose with data.prompt_key"),
                [first, second] => Ok(first.or(second)),
            },
            named => Ok(named),
        }
    }

    /// Each of a record's columns, and whether its row uses that, given whether it has tools, a response and
    /// transcripts.
    pub(crate) fn uses<'a>(
        &self,
        record: Record<'a>,
        [tools, response, transcripts]: [bool; 3],
    ) -> Result<Vec<(&'a str, bool)>> {
        let mut used: Vec<&str> = ALWAYS.into_iter().chain([&*self.data_source]).collect();
        let prompt = self.prompt_column(record)?;
        let is_chat = prompt.map(|name| record.get(name)).transpose()?.flatten().is_some_and(|it| it.is_array());
        used.extend(prompt);
        used.extend(CONVERSATIONS.into_iter().chain(["instruction"]).filter(|_| prompt.is_none()));
        used.extend(record.input_columns()?.iter().filter(|_| !is_chat));
        used.extend(tools.then_some("tools"));
        used.extend(OF_RESPONSES.into_iter().filter(|_| response));
        used.extend(shape::COLUMNS.into_iter().filter(|_| transcripts));
        if dump::is_dump(record, &self.prompt)? {
            used.extend(OF_DUMPS);
        } else if !record.0.keys().any(|column| self.holds_answer(column)) {
            let model = record.get("reward_model")?.map(decoded).transpose()?;
            let nested = model.as_deref().and_then(|model| model.as_object()).map(Record);
            let is_nested = nested.map(|model| model.get("ground_truth")).transpose()?.flatten().is_some();
            let has = |name: &&str| record.get(name).is_ok_and(|value| value.is_some());
            used.extend(if is_nested { Some("reward_model") } else { ANSWERS.into_iter().find(has) });
        }
        let is_used = |column: &str| {
            used.iter().any(|name| same_name(column, name))
                || self.holds_answer(column)
                || column.starts_with("extra_info.")
        };
        Ok(record.0.keys().map(|column| (column.as_str(), is_used(column))).collect())
    }
}

/// Whether a column is the one that a path names, or the struct that has that field.
fn holds(column: &str, path: &str) -> bool {
    same_name(column, path) || path.split('.').next().is_some_and(|first| same_name(column, first))
}
