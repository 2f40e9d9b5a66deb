//! Demonstrations and pairs: whole texts and chats, from the columns that TRL, Alpaca and ShareGPT keep them in.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::message::{self, Message};
use crate::record::{CONVERSATIONS, Record, SYSTEM, brief, common_start, decoded, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transcript {
    /// As a template sees it. The assistant's turns after the first `prompt` messages are trained on.
    Chat { messages: Vec<Value>, prompt: usize },
    /// No template is applied.
    Text { prompt: String, completion: String },
}

/// One column's value.
enum Part {
    Chat(Vec<Value>),
    Text(String),
}

pub(super) struct Reader<'a> {
    pub record: Record<'a>,
    /// The prompt's column, if there is one.
    pub prompt: Option<&'a str>,
    pub is_padded: bool,
}

impl Reader<'_> {
    pub fn demonstration(&self) -> Result<Transcript> {
        if let Some(messages) = self.conversation()? {
            return Ok(Transcript::Chat { messages, prompt: 0 });
        }
        if let Some(completion) = self.part("completion")?
            && let Some(prompt) = self.request()?
        {
            return Ok(join(&prompt, completion));
        }
        // Alpaca's name, and then Dolly's.
        if let Some(output) = self.text("output")?.or(self.text("response")?)
            && let Some(prompt) = self.alpaca()?
        {
            return Ok(join(&Part::Chat(prompt), Part::Text(output)));
        }
        let completion = self.text("text")?.with_context(|| {
            format!(
                "it needs `messages`, `prompt` and `completion`, `text`, `instruction` and `output`, or \
                 `conversations`, and these are null or missing among {}",
                self.record.names()
            )
        })?;
        Ok(Transcript::Text { prompt: String::new(), completion })
    }

    /// The chosen first.
    pub fn pair(&self) -> Result<[Transcript; 2]> {
        let side =
            |name| self.part(name)?.with_context(|| format!("`{name}` is null or missing; a pair needs both sides"));
        let sides = [side("chosen")?, side("rejected")?];
        let prompt = match self.conversation()? {
            Some(chat) if self.prompt()?.is_none() => Some(Part::Chat(chat)),
            _ => self.request()?,
        };
        let column =
            self.prompt.or(["instruction", "input"].into_iter().find(|name| self.record.0.contains_key(*name)));
        if prompt.is_none()
            && let Some(name) = column
        {
            // Whole chats have their prompt within them, but two answers alone would pass for whole texts.
            let is_whole = matches!(&sides[0], Part::Chat(chosen) if opens_chat(chosen));
            ensure!(is_whole, "the prompt is missing: `{name}` is null or empty; fill it in, or remove the row");
        }
        Ok(match (prompt, sides) {
            // Some sets repeat the prompt beside two whole chats.
            (prompt, [Part::Chat(chosen), Part::Chat(rejected)]) if prompt.is_none() || opens_chat(&chosen) => {
                let chosen = self.with_system(chosen)?;
                let rejected = self.with_system(rejected)?;
                let prompt = chosen.iter().zip(&rejected).take_while(|(a, b)| a == b).count();
                [chosen, rejected].map(|messages| Transcript::Chat { messages, prompt })
            }
            (None, [Part::Text(chosen), Part::Text(rejected)]) => {
                ensure!(
                    self.system()?.is_none(),
                    "it has a system prompt, and `chosen` and `rejected` are whole texts with no place for one; put \
                     the question in a `prompt` column"
                );
                let shared = common_start(&chosen, &rejected);
                let prompt = shared.strip_suffix(' ').unwrap_or(shared);
                [&chosen, &rejected]
                    .map(|whole| Transcript::Text { prompt: prompt.into(), completion: whole[prompt.len()..].into() })
            }
            (Some(prompt), sides @ ([Part::Chat(_), Part::Chat(_)] | [Part::Text(_), Part::Text(_)])) => {
                sides.map(|side| join(&prompt, side))
            }
            _ => bail!("one of `chosen` and `rejected` is text and the other a chat; make them alike"),
        })
    }

    fn prompt(&self) -> Result<Option<Part>> {
        self.prompt.map_or(Ok(None), |name| self.part(name))
    }

    /// All that comes before the response. A prompt in text stays text, unless the data has a column for system
    /// prompts.
    fn request(&self) -> Result<Option<Part>> {
        let messages = match self.prompt()? {
            None => return Ok(self.alpaca()?.map(Part::Chat)),
            Some(Part::Chat(messages)) => messages,
            Some(Part::Text(text)) => {
                let text = self.with_input(text)?;
                if !self.record.has_any(&SYSTEM)? {
                    return Ok(Some(Part::Text(text)));
                }
                vec![turn("user", text)]
            }
        };
        Ok(Some(Part::Chat(self.with_system(messages)?)))
    }

    fn text(&self, name: &str) -> Result<Option<String>> {
        let Some(value) = self.record.get(name)? else { return Ok(None) };
        ensure!(!value.is_array() && !value.is_object(), "`{name}` is {}, not text", brief(value));
        Ok(Some(text(value)))
    }

    /// A response may well be JSON, so text is a chat only if it holds a list of messages.
    fn part(&self, name: &str) -> Result<Option<Part>> {
        let Some(value) = self.record.get(name)? else { return Ok(None) };
        let read = || {
            let is_list = value.as_str().is_some_and(|text| text.trim_start().starts_with('['));
            let items = match if is_list { decoded(value)?.into_owned() } else { value.clone() } {
                Value::Array(items) if !is_list || items.first().is_some_and(message::is_message) => items,
                one @ Value::Object(_) => vec![one],
                _ => return Ok(Part::Text(text(value))),
            };
            let messages = message::messages(&items.into(), self.is_padded && !is_list)?;
            anyhow::Ok(Part::Chat(messages.into_iter().map(|(_, seen)| seen).collect()))
        };
        read().map(Some).with_context(|| format!("`{name}`"))
    }

    pub fn conversation(&self) -> Result<Option<Vec<Value>>> {
        for name in CONVERSATIONS {
            match self.part(name)? {
                Some(Part::Chat(messages)) => return self.with_system(messages).map(Some),
                Some(Part::Text(text)) => bail!("`{name}` is {}, not a list of messages", brief(&text.into())),
                None => {}
            }
        }
        Ok(None)
    }

    fn system(&self) -> Result<Option<String>> {
        let given: Vec<Option<String>> = SYSTEM.iter().map(|name| self.text(name)).collect::<Result<_>>()?;
        Ok(given.into_iter().flatten().find(|text| !text.trim().is_empty()))
    }

    /// Puts the row's system prompt first, unless the chat already starts with it.
    pub fn with_system(&self, mut messages: Vec<Value>) -> Result<Vec<Value>> {
        let Some(system) = self.system()? else { return Ok(messages) };
        match messages.first().filter(|first| first["role"] == "system") {
            Some(own) => ensure!(
                message::flattened(&own["content"]).contains(system.trim()),
                "it has one system prompt in a column, and another among its messages; keep one"
            ),
            None => messages.insert(0, turn("system", system)),
        }
        Ok(messages)
    }

    /// Adds what a request is about, which Alpaca and Dolly keep in a column of its own, unless the request has it.
    pub fn with_input(&self, mut request: String) -> Result<String> {
        for name in self.record.input_columns()?.iter().filter(|name| self.prompt != Some(name)) {
            let Some(input) = self.text(name)?.filter(|input| !input.trim().is_empty()) else { continue };
            let is_repeated = self.prompt.is_some_and(|name| name != "instruction") && request.contains(input.trim());
            if request.is_empty() {
                request = input;
            } else if !is_repeated {
                request = format!("{request}\n{input}");
            }
        }
        Ok(request)
    }

    /// The chat up to the response.
    pub fn alpaca(&self) -> Result<Option<Vec<Value>>> {
        let request = self.with_input(self.text("instruction")?.unwrap_or_default())?;
        if request.is_empty() {
            return Ok(None);
        }
        let history = self
            .record
            .get("history")?
            .map(|history| anyhow::Ok(serde_json::from_value(decoded(history)?.into_owned())?));
        let history: Option<Vec<[String; 2]>> =
            history.transpose().context("`history` is no list of [request, response]")?;
        let earlier = history
            .into_iter()
            .flatten()
            .flat_map(|[request, response]| [turn("user", request), turn("assistant", response)]);
        self.with_system(earlier.chain([turn("user", request)]).collect()).map(Some)
    }
}

impl Transcript {
    /// Puts it first, unless this is text or has a system message. Says whether it now has it.
    pub fn add_system_prompt(&mut self, text: &str) -> bool {
        let Self::Chat { messages, prompt } = self else { return false };
        if let Some(own) = messages.iter().find(|message| message["role"] == "system") {
            return own["content"] == text;
        }
        messages.insert(0, turn("system", text));
        *prompt += usize::from(*prompt > 0);
        true
    }
}

/// Two texts stay text, as in TRL. If either is a chat, so is the whole.
fn join(prompt: &Part, completion: Part) -> Transcript {
    let start = match (prompt, &completion) {
        (Part::Text(prompt), Part::Text(completion)) => {
            return Transcript::Text { prompt: prompt.clone(), completion: completion.clone() };
        }
        (Part::Text(prompt), _) => vec![turn("user", prompt)],
        (Part::Chat(messages), _) => messages.clone(),
    };
    let rest = match completion {
        Part::Text(text) => vec![turn("assistant", text)],
        Part::Chat(messages) => messages,
    };
    Transcript::Chat { prompt: start.len(), messages: [start, rest].concat() }
}

fn opens_chat(messages: &[Value]) -> bool {
    messages[0]["role"] == "system" || messages[0]["role"] == "user"
}

fn turn(role: &str, content: impl Into<String>) -> Value {
    Message::new(role, content).for_template()
}
