//! Reads demonstrations and preference pairs from the columns that TRL, Alpaca and ShareGPT use.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::message::{self, Message};
use crate::record::{CHAT_COLUMNS, Record, SYSTEM_COLUMNS, common_prefix, parse_embedded_json, preview, to_text};

/// A complete text or chat to train on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transcript {
    /// A chat, as its template receives it. The assistant's turns after the first `prompt` messages are trained on.
    Chat { messages: Vec<Value>, prompt: usize },
    /// Raw text, to which no template is applied. Only the completion is trained on.
    Text { prompt: String, completion: String },
}

/// The value of one column, which is either messages or text.
enum Cell {
    Chat(Vec<Value>),
    Text(String),
}

pub(super) struct TranscriptReader<'a> {
    pub record: Record<'a>,
    pub prompt_column: Option<&'a str>,
    pub is_padded: bool,
}

impl TranscriptReader<'_> {
    pub fn demonstration(&self) -> Result<Transcript> {
        if let Some(messages) = self.conversation()? {
            return Ok(Transcript::Chat { messages, prompt: 0 });
        }
        if let Some(completion) = self.cell("completion")?
            && let Some(prompt) = self.full_prompt()?
        {
            return Ok(join_prompt_and_completion(&prompt, completion));
        }
        // Alpaca calls the response `output`, and Dolly calls it `response`.
        if let Some(output) = self.text_column("output")?.or(self.text_column("response")?)
            && let Some(prompt) = self.alpaca_prompt()?
        {
            return Ok(join_prompt_and_completion(&Cell::Chat(prompt), Cell::Text(output)));
        }
        let completion = self.text_column("text")?.with_context(|| {
            format!(
                "it needs `messages`, `prompt` and `completion`, `text`, `instruction` and `output`, or \
                 `conversations`, and these are null or missing among {}",
                self.record.column_list()
            )
        })?;
        Ok(Transcript::Text { prompt: String::new(), completion })
    }

    /// Returns the chosen and the rejected transcript, in that order.
    pub fn pair(&self) -> Result<[Transcript; 2]> {
        let side =
            |name| self.cell(name)?.with_context(|| format!("`{name}` is null or missing; a pair needs both sides"));
        let sides = [side("chosen")?, side("rejected")?];
        let prompt = match self.conversation()? {
            Some(chat) if self.prompt_cell()?.is_none() => Some(Cell::Chat(chat)),
            _ => self.full_prompt()?,
        };
        let column =
            self.prompt_column.or(["instruction", "input"].into_iter().find(|name| self.record.0.contains_key(*name)));
        if prompt.is_none()
            && let Some(name) = column
        {
            // Whole chats contain their prompt. Two bare responses do not, and would be mistaken for whole texts.
            let is_whole = matches!(&sides[0], Cell::Chat(chosen) if is_whole_chat(chosen));
            ensure!(is_whole, "the prompt is missing: `{name}` is null or empty; fill it in, or remove the row");
        }
        Ok(match (prompt, sides) {
            // Some datasets have a prompt column that only repeats the start of two whole chats.
            (prompt, [Cell::Chat(chosen), Cell::Chat(rejected)]) if prompt.is_none() || is_whole_chat(&chosen) => {
                let chosen = self.with_system(chosen)?;
                let rejected = self.with_system(rejected)?;
                let prompt = chosen.iter().zip(&rejected).take_while(|(a, b)| a == b).count();
                [chosen, rejected].map(|messages| Transcript::Chat { messages, prompt })
            }
            (None, [Cell::Text(chosen), Cell::Text(rejected)]) => {
                ensure!(
                    self.system_prompt()?.is_none(),
                    "it has a system prompt, and `chosen` and `rejected` are whole texts with no place for one; put \
                     the question in a `prompt` column"
                );
                let shared = common_prefix(&chosen, &rejected);
                let prompt = shared.strip_suffix(' ').unwrap_or(shared);
                [&chosen, &rejected]
                    .map(|whole| Transcript::Text { prompt: prompt.into(), completion: whole[prompt.len()..].into() })
            }
            (Some(prompt), sides @ ([Cell::Chat(_), Cell::Chat(_)] | [Cell::Text(_), Cell::Text(_)])) => {
                sides.map(|side| join_prompt_and_completion(&prompt, side))
            }
            _ => bail!("one of `chosen` and `rejected` is text and the other a chat; give both in the same form"),
        })
    }

    fn prompt_cell(&self) -> Result<Option<Cell>> {
        self.prompt_column.map_or(Ok(None), |name| self.cell(name))
    }

    /// Returns everything that precedes the response. A text prompt stays text, unless the data has a system prompt
    /// column.
    fn full_prompt(&self) -> Result<Option<Cell>> {
        let messages = match self.prompt_cell()? {
            None => return Ok(self.alpaca_prompt()?.map(Cell::Chat)),
            Some(Cell::Chat(messages)) => messages,
            Some(Cell::Text(text)) => {
                let text = self.with_input(text)?;
                if !self.record.has_any(&SYSTEM_COLUMNS)? {
                    return Ok(Some(Cell::Text(text)));
                }
                vec![template_message("user", text)]
            }
        };
        Ok(Some(Cell::Chat(self.with_system(messages)?)))
    }

    fn text_column(&self, name: &str) -> Result<Option<String>> {
        let Some(value) = self.record.get(name)? else { return Ok(None) };
        ensure!(!value.is_array() && !value.is_object(), "`{name}` is {}, not text", preview(value));
        Ok(Some(to_text(value)))
    }

    /// Reads a column as messages or as text. A response may itself be JSON, so a string counts as a chat only if it
    /// holds a list of messages.
    fn cell(&self, name: &str) -> Result<Option<Cell>> {
        let Some(value) = self.record.get(name)? else { return Ok(None) };
        let read = || {
            let is_list = value.as_str().is_some_and(|text| text.trim_start().starts_with('['));
            let parsed = if is_list { parse_embedded_json(value)?.into_owned() } else { value.clone() };
            let items = match parsed {
                Value::Array(items) if !is_list || items.first().is_some_and(message::is_message) => items,
                one @ Value::Object(_) => vec![one],
                _ => return Ok(Cell::Text(to_text(value))),
            };
            let messages = message::parse_messages(&items.into(), self.is_padded && !is_list)?;
            anyhow::Ok(Cell::Chat(messages.into_iter().map(|parsed| parsed.template_json).collect()))
        };
        read().map(Some).with_context(|| format!("`{name}`"))
    }

    /// Returns the whole chat in `messages` or `conversations`, with the row's system prompt.
    pub fn conversation(&self) -> Result<Option<Vec<Value>>> {
        for name in CHAT_COLUMNS {
            match self.cell(name)? {
                Some(Cell::Chat(messages)) => return self.with_system(messages).map(Some),
                Some(Cell::Text(text)) => bail!("`{name}` is {}, not a list of messages", preview(&text.into())),
                None => {}
            }
        }
        Ok(None)
    }

    fn system_prompt(&self) -> Result<Option<String>> {
        let given: Vec<Option<String>> =
            SYSTEM_COLUMNS.iter().map(|name| self.text_column(name)).collect::<Result<_>>()?;
        Ok(given.into_iter().flatten().find(|text| !text.trim().is_empty()))
    }

    /// Prepends the system prompt from the row's column, unless the chat already starts with it.
    pub fn with_system(&self, mut messages: Vec<Value>) -> Result<Vec<Value>> {
        let Some(system) = self.system_prompt()? else { return Ok(messages) };
        match messages.first().filter(|first| first["role"] == "system") {
            Some(existing) => ensure!(
                message::content_text(&existing["content"]).contains(system.trim()),
                "it has one system prompt in a column, and another among its messages; keep one"
            ),
            None => messages.insert(0, template_message("system", system)),
        }
        Ok(messages)
    }

    /// Appends Alpaca's `input` or Dolly's `context` to a request, unless the request already contains it.
    pub fn with_input(&self, mut request: String) -> Result<String> {
        for name in self.record.input_columns()?.iter().filter(|name| self.prompt_column != Some(name)) {
            let Some(input) = self.text_column(name)?.filter(|input| !input.trim().is_empty()) else { continue };
            let is_repeated =
                self.prompt_column.is_some_and(|name| name != "instruction") && request.contains(input.trim());
            if request.is_empty() {
                request = input;
            } else if !is_repeated {
                request = format!("{request}\n{input}");
            }
        }
        Ok(request)
    }

    /// Builds the chat that precedes the response from Alpaca's `history`, `instruction` and `input`.
    pub fn alpaca_prompt(&self) -> Result<Option<Vec<Value>>> {
        let request = self.with_input(self.text_column("instruction")?.unwrap_or_default())?;
        if request.is_empty() {
            return Ok(None);
        }
        let mut messages = Vec::new();
        if let Some(history) = self.record.get("history")? {
            let parse = || anyhow::Ok(serde_json::from_value(parse_embedded_json(history)?.into_owned())?);
            let exchanges: Vec<[String; 2]> =
                parse().context("`history` is not a list of [request, response] pairs")?;
            for [request, response] in exchanges {
                messages.push(template_message("user", request));
                messages.push(template_message("assistant", response));
            }
        }
        messages.push(template_message("user", request));
        self.with_system(messages).map(Some)
    }
}

impl Transcript {
    /// Prepends a system message, unless the transcript is raw text or already has one. Returns whether its system
    /// message is now `text`.
    pub fn add_system_prompt(&mut self, text: &str) -> bool {
        let Self::Chat { messages, prompt } = self else { return false };
        if let Some(existing) = messages.iter().find(|message| message["role"] == "system") {
            return existing["content"] == text;
        }
        messages.insert(0, template_message("system", text));
        if *prompt > 0 {
            *prompt += 1;
        }
        true
    }
}

/// Two texts are joined as raw text, as in TRL. If either is a chat, the result is a chat.
fn join_prompt_and_completion(prompt: &Cell, completion: Cell) -> Transcript {
    let start = match (prompt, &completion) {
        (Cell::Text(prompt), Cell::Text(completion)) => {
            return Transcript::Text { prompt: prompt.clone(), completion: completion.clone() };
        }
        (Cell::Text(prompt), _) => vec![template_message("user", prompt)],
        (Cell::Chat(messages), _) => messages.clone(),
    };
    let rest = match completion {
        Cell::Text(text) => vec![template_message("assistant", text)],
        Cell::Chat(messages) => messages,
    };
    Transcript::Chat { prompt: start.len(), messages: [start, rest].concat() }
}

/// Returns whether the messages start as a chat does, rather than with a response.
fn is_whole_chat(messages: &[Value]) -> bool {
    messages[0]["role"] == "system" || messages[0]["role"] == "user"
}

fn template_message(role: &str, content: impl Into<String>) -> Value {
    Message::new(role, content).for_template()
}
