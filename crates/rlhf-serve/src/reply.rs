//! Turns a response's tokens into text and tool calls, both incrementally and once the response has finished.

use std::sync::Arc;

use anyhow::Result;
use rlhf_data::{ParsedTurn, ReasoningStart, TextStream, Tokenizer, ToolCallFormat, before_marker, stable_hash};
use rlhf_model::{Alternatives, SampledToken};
use serde_json::{Value, json};

use crate::generator::FinishReason;

/// A finished response.
#[derive(Clone)]
pub struct Reply {
    pub tokens: Vec<SampledToken>,
    pub finish: FinishReason,
    /// The request's stop string that ended the reply.
    pub stop_string: Option<String>,
    pub parsed: ParsedTurn,
    /// The reply as an assistant message for the chat template. It omits malformed tool calls.
    pub message: Value,
}

/// A response that is still being generated.
#[derive(Default)]
pub struct PartialReply {
    pub tokens: Vec<SampledToken>,
    /// The most likely tokens at each position.
    pub top_log_probs: Vec<Alternatives>,
    decoded: TextStream,
    /// How many bytes of the reasoning have been sent to the client.
    sent_reasoning: usize,
    /// The same for the content.
    sent_content: usize,
}

impl PartialReply {
    /// Returns the reasoning and the content of `turn` that have not been sent to the client, and counts them as sent.
    pub fn take_unsent(&mut self, turn: &ParsedTurn) -> (String, String) {
        let take = |text: &str, sent_bytes: &mut usize| {
            let unsent = text.get(*sent_bytes..).unwrap_or_default().to_owned();
            *sent_bytes += unsent.len();
            unsent
        };
        let reasoning = take(turn.reasoning.as_deref().unwrap_or_default(), &mut self.sent_reasoning);
        (reasoning, take(&turn.content, &mut self.sent_content))
    }
}

pub struct ToolCallParser {
    pub format: &'static ToolCallFormat,
    /// The JSON schemas of the tools.
    pub tools: Vec<Value>,
    /// Calls past this number are dropped.
    pub max_calls: usize,
}

/// Decodes the responses to one request.
pub struct Detokenizer {
    pub tokenizer: Arc<Tokenizer>,
    /// `None` treats the whole response as plain content.
    pub parser: Option<ToolCallParser>,
    /// Where the reasoning begins that is split from the content.
    pub reasoning: ReasoningStart,
    /// The text is cut before the first of these strings.
    pub stop: Vec<String>,
    /// The prompt's last token, if the response continues the prompt's text. A decoder needs it to keep a leading
    /// space.
    pub previous_token: Option<u32>,
    /// Seeds the tool call ids, so that they are deterministic and differ between turns.
    pub prompt_hash: u64,
    /// Whether content is returned as it grows, and not only when the response has finished.
    pub is_incremental: bool,
}

impl Detokenizer {
    /// Whether a token appears in the text. Special tokens do only if they mark tool calls or reasoning.
    fn is_text(&self, token: u32) -> bool {
        match self.tokenizer.special_token(token) {
            None => true,
            Some(text) => {
                self.reasoning.has_marker(&text)
                    || self.parser.as_ref().is_some_and(|parser| parser.format.has_marker(&text))
            }
        }
    }

    /// Decodes an unfinished response's last token, and returns its reasoning and content so far. Text that may still
    /// turn out to be a tool call or a stop string is held back.
    pub fn settled_text(&self, response: &mut PartialReply) -> ParsedTurn {
        if !self.is_incremental {
            return ParsedTurn::default();
        }
        if response.tokens.len() == 1
            && let Some(token) = self.previous_token
        {
            self.tokenizer.decode_next(&mut response.decoded, token);
            response.decoded.text.clear();
        }
        if let Some(last) = response.tokens.last()
            && self.is_text(last.token)
        {
            self.tokenizer.decode_next(&mut response.decoded, last.token);
        }
        let text = response.decoded.text.as_str();
        let before_stop = self.stop.iter().map(|stop| before_marker(text, stop)).min().unwrap_or(text);
        let (reasoning, rest) = self.reasoning.split(before_stop, true);
        let mut settled =
            ParsedTurn { reasoning: reasoning.map(String::from), content: rest.into(), calls: Vec::new() };
        if let Some(ToolCallParser { format, .. }) = &self.parser {
            settled.reasoning = settled.reasoning.or_else(|| format.reasoning_so_far(rest));
            settled.content = format.streamable_content(rest).into();
        }
        settled
    }

    /// Decodes and parses a response that has finished.
    pub fn finish(&self, response: &PartialReply, finish: FinishReason) -> Result<Reply> {
        let without_eos = &response.tokens[..response.tokens.len() - usize::from(finish == FinishReason::EndToken)];
        let ids: Vec<u32> =
            without_eos.iter().map(|sampled| sampled.token).filter(|&token| self.is_text(token)).collect();
        let mut text = self.tokenizer.decode_after(self.previous_token.as_slice(), &ids)?;
        let first_stop = self.stop.iter().filter_map(|stop| Some((text.find(stop)?, stop))).min();
        if let Some((position, _)) = first_stop {
            text.truncate(position);
        }
        let (reasoning, text) = self.reasoning.split(&text, false);
        let mut parsed = match &self.parser {
            Some(parser) => {
                let mut parsed = parser.format.parse(text, &parser.tools, finish == FinishReason::Length);
                parsed.calls.truncate(parser.max_calls);
                parsed
            }
            None => ParsedTurn { content: text.into(), ..ParsedTurn::default() },
        };
        parsed.reasoning = reasoning.map(String::from).or(parsed.reasoning);
        let message = assistant_message(&parsed, self.prompt_hash ^ stable_hash(ids));
        let stop_string = first_stop.map(|(_, stop)| stop.clone());
        Ok(Reply { tokens: response.tokens.clone(), finish, stop_string, parsed, message })
    }
}

/// Builds a reply's message. The ids of its tool calls count up from `id_seed`.
fn assistant_message(parsed: &ParsedTurn, id_seed: u64) -> Value {
    let mut calls = Vec::new();
    for (index, call) in parsed.calls.iter().flatten().enumerate() {
        // Mistral's templates require an id of nine letters or digits.
        let id = format!("{:09x}", id_seed.wrapping_add(index as u64) % (1 << 36));
        calls.push(call.to_json(&id));
    }
    let mut message = json!({"role": "assistant", "content": parsed.content});
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}
