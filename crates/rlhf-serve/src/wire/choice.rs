//! The trait for the formats that answer with `choices`.

use std::ops::Range;

use rlhf_data::Tokenizer;
use rlhf_model::Alternatives;
use serde_json::Value;

use super::params::Params;
use crate::error::ApiError;
use crate::reply::{PartialReply, Reply};
use crate::request::{PromptInput, ToolChoice};
use crate::response_stream::ResponseStream;

/// The maximum number of responses to one HTTP request, over all its prompts.
pub const MAX_CHOICES: usize = 128;
pub const MAX_TOP_LOG_PROBS: usize = 20;

pub trait ChoiceFormat: Send + Sync + 'static {
    /// The start of each response's `id`.
    const ID_PREFIX: &str;
    /// The `object` field of a whole response.
    const OBJECT: &str;
    /// The `object` field of a streamed chunk.
    const CHUNK_OBJECT: &str;
    /// The default for `max_tokens`. `None` allows as many tokens as fit.
    const DEFAULT_MAX_TOKENS: Option<usize>;
    const SUPPORTS_ECHO: bool;
    /// Whether `prompt_token_ids` is also written at the top level of a response, where vLLM has it for chats.
    const HAS_TOP_LEVEL_PROMPT_IDS: bool;

    /// Takes the parameters that are specific to this format.
    fn parse(params: &mut Params) -> Result<FormatParams, ApiError>;

    /// Returns the name and value of the field that holds a choice's content.
    fn content(choice: &Choice) -> (&'static str, Value);

    /// Returns a choice's `logprobs`.
    fn log_probs(choice: &Choice) -> Value;
}

/// The parameters that each format spells differently.
pub struct FormatParams {
    pub prompts: Vec<PromptInput>,
    /// How many of the most likely tokens to report at each position. `None` reports no log-probabilities at all.
    pub top_log_probs: Option<usize>,
    pub tool_choice: ToolChoice,
    pub response_schema: Option<Value>,
}

/// What the client wants in the response.
#[derive(Clone, Copy)]
pub struct ResponseOptions {
    pub stream: bool,
    /// Whether a stream ends with a chunk that reports the usage.
    pub stream_usage: bool,
    pub log_probs: bool,
    pub token_ids: bool,
    /// Whether each choice starts with its prompt.
    pub echo: bool,
    /// Whether each choice holds only its prompt, because `max_tokens` is 0.
    pub echo_only: bool,
}

/// One entry of `choices`: a whole response, or in a stream one token of it.
pub struct Choice<'a> {
    pub tokenizer: &'a Tokenizer,
    pub response: &'a PartialReply,
    /// The positions in `response` that this choice covers.
    pub positions: Range<usize>,
    /// The content that those tokens add.
    pub text: &'a str,
    /// The reasoning that they add, if it is separated from the content.
    pub reasoning: &'a str,
    /// The finished reply, if this choice ends the response.
    pub reply: Option<&'a Reply>,
    /// The request whose prompt is written before the text.
    pub echoed: Option<&'a ResponseStream>,
    pub is_chunk: bool,
}

pub struct TokenLogProbs<'a> {
    pub token: u32,
    pub log_prob: f32,
    /// The most likely tokens at the same position.
    pub top: &'a Alternatives,
}

impl Choice<'_> {
    pub fn token_log_probs(&self) -> impl Iterator<Item = TokenLogProbs<'_>> {
        self.positions.clone().map(|position| {
            let sampled = &self.response.tokens[position];
            let top = &self.response.top_log_probs[position];
            TokenLogProbs { token: sampled.token, log_prob: sampled.stats.log_prob, top }
        })
    }

    /// Returns the text of one token. It is decoded after a copy of itself, so that it keeps any leading space.
    pub fn token_text(&self, token: u32) -> String {
        self.tokenizer.decode_after(&[token], &[token]).unwrap_or_default()
    }

    /// Returns the reply's well-formed tool calls, if it has any.
    pub fn tool_calls(&self) -> Option<&Vec<Value>> {
        self.reply?.message["tool_calls"].as_array()
    }
}
