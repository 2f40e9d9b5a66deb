//! Demonstrations and pairs: whole texts and chats, from the columns that TRL, Alpaca and ShareGPT keep them in.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::message::{self, Message};
use crate::record::{Record, brief, common_start, decoded, text};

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
        let whole = self.conversation()?;
        let (completion, prompt) = (self.part("completion")?, self.prompt()?);
        if let Some(messages) = whole {
            return Ok(Transcript::Chat { messages, prompt: 0 });
        } else if let Some((prompt, completion)) = prompt.as_ref().zip(completion) {
            return Ok(join(prompt, completion));
        } else if let Some((prompt, output)) = self.alpaca()?.zip(self.text("output")?) {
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
        let chat = self.conversation()?.map_or_else(|| self.alpaca(), |chat| Ok(Some(chat)))?;
        let prompt = self.prompt()?.or(chat.map(Part::Chat));
        if let (None, Some(name)) = (&prompt, self.prompt) {
            // Whole chats have their prompt within them, but two answers alone would pass for whole texts.
            let is_whole = matches!(&sides[0], Part::Chat(chosen) if opens_chat(chosen));
            ensure!(is_whole, "the prompt is missing: `{name}` is null or empty; fill it in, or remove the row");
        }
        Ok(match (prompt, sides) {
            // Some sets repeat the prompt beside two whole chats.
            (prompt, [Part::Chat(chosen), Part::Chat(rejected)]) if prompt.is_none() || opens_chat(&chosen) => {
                let prompt = chosen.iter().zip(&rejected).take_while(|(a, b)| a == b).count();
                [chosen, rejected].map(|messages| Transcript::Chat { messages, prompt })
            }
            (None, [Part::Text(chosen), Part::Text(rejected)]) => {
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

    fn text(&self, name: &str) -> Result<Option<String>> {
        let Some(value) = self.record.get(name)? else { return Ok(None) };
        ensure!(!value.is_array() && !value.is_object(), "`{name}` is {}, not text", brief(value));
        Ok(Some(text(value)))
    }

    /// A response may well be JSON, so text is a chat only if it holds a list of messages.
    fn part(&self, name: &str) -> Result<Option<Part>> {
        let Some(value) = self.record.get(name)? else { return Ok(None) };
        let is_message = |item: &Value| item.get("role").or(item.get("from")).is_some();
        let read = || {
            let is_list = value.as_str().is_some_and(|text| text.trim_start().starts_with('['));
            let items = match if is_list { decoded(value)?.into_owned() } else { value.clone() } {
                Value::Array(items) if !is_list || items.first().is_some_and(is_message) => items,
                one @ Value::Object(_) => vec![one],
                _ => return Ok(Part::Text(text(value))),
            };
            let items = items.into_iter().map(from_sharegpt).collect::<Result<_>>()?;
            let messages = message::messages(&items, self.is_padded && !is_list)?;
            anyhow::Ok(Part::Chat(messages.into_iter().map(|(_, seen)| seen).collect()))
        };
        read().map(Some).with_context(|| format!("`{name}`"))
    }

    fn conversation(&self) -> Result<Option<Vec<Value>>> {
        for name in ["messages", "conversations"] {
            match self.part(name)? {
                Some(Part::Chat(messages)) if messages[0]["role"] == "system" => return Ok(Some(messages)),
                Some(Part::Chat(messages)) => return Ok(Some(self.system()?.into_iter().chain(messages).collect())),
                Some(Part::Text(text)) => bail!("`{name}` is {}, not a list of messages", brief(&text.into())),
                None => {}
            }
        }
        Ok(None)
    }

    fn system(&self) -> Result<Option<Value>> {
        Ok(self.text("system")?.filter(|text| !text.is_empty()).map(|text| turn("system", text)))
    }

    /// The chat up to the response.
    fn alpaca(&self) -> Result<Option<Vec<Value>>> {
        let Some(instruction) = self.text("instruction")? else { return Ok(None) };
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
        let request = [Some(instruction), self.text("input")?].into_iter().flatten().filter(|text| !text.is_empty());
        let request = turn("user", request.collect::<Vec<_>>().join("\n"));
        Ok(Some(self.system()?.into_iter().chain(earlier).chain([request]).collect()))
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

fn from_sharegpt(item: Value) -> Result<Value> {
    let (Some(from), None) = (item["from"].as_str(), item["role"].as_str()) else { return Ok(item) };
    let role = match &*from.to_lowercase() {
        "human" | "user" => "user",
        "gpt" | "chatgpt" | "bing" | "bard" | "assistant" => "assistant",
        "system" => "system",
        "observation" | "tool" => "tool",
        "function_call" => {
            let calls = decoded(&item["value"])?.into_owned();
            let calls = if let Value::Array(calls) = calls { calls } else { vec![calls] };
            ensure!(calls.iter().all(Value::is_object), "a `function_call` is {}, not JSON", brief(&item["value"]));
            let calls: Vec<Value> = calls.iter().map(|call| json!({"type": "function", "function": call})).collect();
            return Ok(json!({"role": "assistant", "tool_calls": calls}));
        }
        _ => bail!("a message is from `{from}`, which is none of human, gpt, system, function_call and observation"),
    };
    Ok(json!({"role": role, "content": item["value"]}))
}
