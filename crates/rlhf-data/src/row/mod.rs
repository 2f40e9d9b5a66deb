//! One row of a dataset, with the columns of verl's schema and those of a stored trajectory.

pub(crate) mod origin;
mod parse;
mod transcript;
mod values;

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::origin::Origin;
pub use self::transcript::Transcript;
use crate::chat::TemplateInputs;
use crate::message::{Message, content_text};
use crate::record::{EARLIER_SEQUENCES, POLICY_TURNS, TEMPLATE_ARGS};
use crate::turn_span::TurnSpan;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Row {
    #[serde(skip)]
    pub origin: Origin,
    pub data_source: Option<String>,
    /// The prompt's messages. It is empty only if the row has `prompt_ids` or `transcripts`.
    pub prompt: Vec<Message>,
    /// The prompt as the chat template receives it. It is set only if a message has more than a role and plain text.
    pub chat: Option<Vec<Value>>,
    /// Whether the file has the prompt as plain text rather than as messages.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_bare_prompt: bool,
    /// The value of the `tools` column, which may not be a list of schemas; see [`Row::tool_schemas`].
    pub tools: Option<Value>,
    /// The row's own chat template variables.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template_args: Option<Map<String, Value>>,
    /// The prompt after the chat template and without special tokens, as in verl's rollout dumps.
    pub templated_prompt: Option<String>,
    pub ability: Option<String>,
    /// verl's `reward_model.style`.
    pub style: Option<String>,
    /// The ground truth as text. A whole number is its digits, and a list or struct is JSON.
    pub ground_truth: Option<String>,
    /// The ground truth as JSON, if the file does not have it as text.
    pub truth_json: Option<String>,
    /// The `extra_info` column as JSON text.
    pub extra_info: Option<String>,
    /// The id of a stored response's group.
    pub uid: Option<String>,
    pub prompt_ids: Option<Vec<u32>>,
    pub response: Option<String>,
    pub response_ids: Option<Vec<u32>>,
    pub response_mask: Option<Vec<bool>>,
    pub rollout_log_probs: Option<Vec<f32>>,
    pub reward: Option<f64>,
    /// One transcript for a demonstration, or two for a preference pair, with the chosen one first.
    pub transcripts: Vec<Transcript>,
    pub margin: Option<f64>,
    /// Whether the row has KTO's `label: false`, which marks a response to avoid.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_undesirable: bool,
    /// The earlier sequences, as token ids, of a stored episode whose agent rewrote its history.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Row>,
    /// The policy's turns in a stored multi-turn response.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub turns: Vec<TurnSpan>,
    /// All of the file's columns, unchanged. It is set only if the options ask to keep them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Value>,
}

impl Row {
    pub fn has_response(&self) -> bool {
        self.response.is_some() || self.response_ids.is_some()
    }

    /// Returns whether the prompt has to be rendered by the chat template. Token ids and templated text do not.
    pub fn needs_chat_template(&self) -> bool {
        self.prompt_ids.is_none() && self.templated_prompt.is_none()
    }

    /// Returns the prompt's messages as the chat template receives them.
    pub fn messages(&self) -> Vec<Value> {
        self.chat.clone().unwrap_or_else(|| self.prompt.iter().map(Message::for_template).collect())
    }

    /// Returns the row's tools if they are a list of objects, which is what a chat template takes.
    pub fn tool_schemas(&self) -> Option<&[Value]> {
        self.tools.as_ref()?.as_array().map(Vec::as_slice).filter(|tools| tools.iter().all(Value::is_object))
    }

    pub fn template_inputs(&self) -> TemplateInputs<'_> {
        TemplateInputs { tools: self.tool_schemas(), args: self.template_args.as_ref() }
    }

    /// Prepends a system message, unless the row already has one or has already been through the template. Returns
    /// whether the row's system message is now `text`.
    pub fn add_system_prompt(&mut self, text: &str) -> bool {
        if !self.transcripts.is_empty() {
            let mut all_have_it = true;
            for transcript in &mut self.transcripts {
                all_have_it &= transcript.add_system_prompt(text);
            }
            return all_have_it;
        }
        if let Some(existing) = self.prompt.iter().find(|message| message.role == "system") {
            return existing.content == text;
        }
        if !self.needs_chat_template() {
            return false;
        }
        let message = Message::new("system", text);
        if let Some(chat) = &mut self.chat {
            chat.insert(0, message.for_template());
        }
        self.prompt.insert(0, message);
        true
    }

    /// Returns the ground truth with the type that it has in the file, or null if there is none.
    pub fn typed_truth(&self) -> Value {
        let typed = self.truth_json.as_ref().and_then(|json| serde_json::from_str(json).ok());
        typed.unwrap_or_else(|| self.ground_truth.clone().into())
    }

    /// Returns the ground truth as a list, a struct or text. Numbers and booleans become text.
    fn truth_as_json(&self) -> Value {
        match self.typed_truth() {
            nested @ (Value::Array(_) | Value::Object(_)) => nested,
            _ => self.ground_truth.clone().into(),
        }
    }

    pub fn extra_as_json(&self) -> Value {
        self.extra_info.as_ref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    /// Returns the file's columns if they were kept, or else the row in verl's schema, as for a built-in task.
    pub fn all_columns(&self) -> Cow<'_, Map<String, Value>> {
        self.columns.as_ref().and_then(Value::as_object).map_or_else(|| Cow::Owned(self.to_json()), Cow::Borrowed)
    }

    /// Converts the row to verl's schema, followed by any trajectory columns.
    pub fn to_json(&self) -> Map<String, Value> {
        let mut prompt = self.messages();
        for message in prompt.iter_mut().filter(|message| message["content"].is_array()) {
            message["content"] = content_text(&message["content"]).into();
        }
        let reward_model =
            json!({"style": self.style.as_deref().unwrap_or("rule"), "ground_truth": self.truth_as_json()});
        let mask =
            self.response_mask.as_ref().map(|mask| mask.iter().map(|&trained| u8::from(trained)).collect::<Vec<_>>());
        // Widening through the shortest decimal form keeps -0.1 from becoming -0.10000000149.
        let widen =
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
            ("rollout_log_probs", json!(self.rollout_log_probs.as_ref().map(widen))),
            ("transcripts", json!((!self.transcripts.is_empty()).then_some(&self.transcripts))),
            ("margin", json!(self.margin)),
            (POLICY_TURNS, self.turns_as_json().unwrap_or_default()),
            (EARLIER_SEQUENCES, self.earlier_as_json().unwrap_or_default()),
        ];
        columns.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.into(), value)).collect()
    }

    pub(crate) fn turns_as_json(&self) -> Option<Value> {
        (!self.turns.is_empty()).then(|| json!(self.turns))
    }

    pub(crate) fn earlier_as_json(&self) -> Option<Value> {
        (!self.earlier.is_empty()).then(|| self.earlier.iter().map(Self::to_json).collect())
    }
}
