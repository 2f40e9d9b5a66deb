//! One request of an episode with its reply, and the test of whether a later request continues it.

use rlhf_data::{Tokenizer, content_text};
use serde_json::{Value, json};

use crate::generator::FinishReason;
use crate::reply::Reply;
use crate::request::PromptInput;

pub struct Turn {
    pub input: PromptInput,
    /// The index of the turn that this one continues.
    pub parent: Option<usize>,
    /// Every token before the reply, including those of the turns that this one continues.
    pub prompt: Vec<u32>,
    /// The length of the prompt with which this turn's sequence began.
    pub root_prompt_length: usize,
    /// Numbers the turns that have the same prompt, from 0.
    pub sample_index: usize,
    /// The maximum length of the reply under the episode's limits.
    pub token_budget: usize,
    pub reply: Option<Reply>,
    pub role: Option<String>,
    /// The grammar that constrains the reply.
    pub grammar: Option<String>,
    /// The reply's own score.
    pub score: Option<f32>,
    /// Whether the client gave up on the request, and so never saw its reply.
    pub is_abandoned: bool,
}

impl Turn {
    /// Returns the reply, if the client received it.
    pub fn delivered_reply(&self) -> Option<&Reply> {
        if self.is_abandoned { None } else { self.reply.as_ref() }
    }

    /// Returns the tokens of the prompt, followed by those of the reply.
    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        let reply = self.reply.iter().flat_map(|reply| &reply.tokens);
        self.prompt.iter().copied().chain(reply.map(|sampled| sampled.token))
    }

    /// Returns this turn's length in the unit of `input`: messages, bytes or tokens.
    pub fn length_in_units_of(&self, input: &PromptInput) -> usize {
        let Some(reply) = &self.reply else { return 0 };
        match (&self.input, input) {
            (PromptInput::Chat { messages, .. }, PromptInput::Chat { .. }) => messages.len() + 1,
            (PromptInput::Text(text), PromptInput::Text(_)) => text.len() + reply.parsed.content.len(),
            _ => self.prompt.len() + reply.tokens.len(),
        }
    }

    /// Whether `input` starts with this turn's request and reply.
    pub fn is_prefix_of(&self, input: &PromptInput) -> bool {
        let Some(reply) = self.delivered_reply() else { return false };
        match (&self.input, input) {
            (PromptInput::Chat { messages: own_messages, .. }, PromptInput::Chat { messages, .. }) => {
                let Some(prefix) = messages.get(..=own_messages.len()) else { return false };
                // The comparison runs backwards, because the turns of an episode mostly start alike.
                let expected = own_messages.iter().chain([&reply.message]).rev().map(essential_fields);
                prefix.iter().rev().map(essential_fields).eq(expected)
                    && self.input.template_inputs() == input.template_inputs()
            }
            (PromptInput::Text(own_text), PromptInput::Text(text)) => {
                text.strip_prefix(own_text).is_some_and(|rest| rest.starts_with(&reply.parsed.content))
            }
            (_, PromptInput::Ids(ids)) => ids.starts_with(&self.tokens().collect::<Vec<_>>()),
            _ => false,
        }
    }

    /// Builds the prompt for an `input` that this turn is a prefix of: the turn's own tokens, followed by the tokens of
    /// what `input` adds. Returns `None` if the two cannot be joined.
    pub fn continued_prompt(&self, input: &PromptInput, tokenizer: &Tokenizer, max_tokens: usize) -> Option<Vec<u32>> {
        let reply = self.reply.as_ref()?;
        let prefix_length = self.length_in_units_of(input);
        let added = match input {
            PromptInput::Chat { messages, .. } => {
                let ended_with_eos = reply.finish == FinishReason::EndToken;
                let new_messages = &messages[prefix_length..];
                tokenizer
                    .tokens_between_turns(
                        &reply.message,
                        ended_with_eos,
                        new_messages,
                        input.template_inputs(),
                        max_tokens,
                    )
                    .ok()?
            }
            // The client's text lacks the end token or stop string that was sampled, so the turn's tokens do not match
            // it.
            PromptInput::Text(_) if reply.finish != FinishReason::Length => return None,
            PromptInput::Text(text) => tokenizer.encode_start(&text[prefix_length..], max_tokens).ok()?,
            PromptInput::Ids(ids) => ids[prefix_length..].into(),
        };
        Some(self.tokens().chain(added).collect())
    }
}

/// Returns the parts of a message that are compared. When clients send a message back, they may add fields, renumber
/// its tool calls and trim its text.
fn essential_fields(message: &Value) -> Value {
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    let calls: Vec<Value> =
        calls.map(|call| json!([call["function"]["name"], call["function"]["arguments"]])).collect();
    json!([message["role"], content_text(&message["content"]).trim(), calls])
}
