//! Writes responses, either as one JSON body or as a stream of chunks.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use rlhf_data::Tokenizer;
use serde_json::{Value, json};

use super::format::{Choice, ResponseOptions, WireFormat};
use crate::error::ApiError;
use crate::generator::FinishReason;
use crate::reply::Reply;
use crate::response_stream::ResponseStream;

pub struct ResponseWriter<F> {
    options: ResponseOptions,
    tokenizer: Arc<Tokenizer>,
    /// The fields with which the body, or every chunk, starts.
    header: Value,
    /// The responses to each prompt.
    streams: Vec<ResponseStream>,
    /// The index of the prompt whose responses are being streamed.
    current_prompt: usize,
    format: PhantomData<F>,
}

pub fn unix_time() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

pub fn error_body(error: &ApiError) -> Value {
    let kind = match error.status {
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}})
}

impl<F: WireFormat> ResponseWriter<F> {
    pub fn new(options: ResponseOptions, streams: Vec<ResponseStream>, model: &str, tokenizer: Arc<Tokenizer>) -> Self {
        let id = format!("{}-{:032x}", F::ID_PREFIX, rand::random::<u128>());
        let object = if options.stream { F::CHUNK_OBJECT } else { F::OBJECT };
        let header = json!({"id": id, "object": object, "created": unix_time(), "model": model});
        Self { options, tokenizer, header, streams, current_prompt: 0, format: PhantomData }
    }

    /// Waits for every response, and returns the whole body.
    pub async fn into_body(mut self) -> Result<Value, ApiError> {
        let mut choices = Vec::new();
        for prompt in 0..self.streams.len() {
            let replies = self.streams[prompt].replies().await?;
            for (sample, reply) in replies.iter().enumerate() {
                choices.push(self.choice(prompt, sample, 0..reply.tokens.len(), &reply.parsed.content, Some(reply)));
            }
        }
        Ok(self.envelope(choices, Some(self.usage())))
    }

    /// Waits for the next chunk of a stream. Returns `None` after the last one.
    pub async fn next_chunk(&mut self) -> Result<Option<Value>, ApiError> {
        while self.current_prompt < self.streams.len() {
            let prompt = self.current_prompt;
            if let Some(delta) = self.streams[prompt].next().await? {
                let length = self.streams[prompt].responses[delta.index].tokens.len();
                let choice = self.choice(prompt, delta.index, length - 1..length, &delta.text, delta.reply.as_ref());
                return Ok(Some(self.envelope(vec![choice], None)));
            }
            self.current_prompt += 1;
            if self.current_prompt == self.streams.len() && self.options.stream_usage {
                return Ok(Some(self.envelope(Vec::new(), Some(self.usage()))));
            }
        }
        Ok(None)
    }

    /// Builds a body or a chunk around `choices`.
    fn envelope(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let mut envelope = self.header.clone();
        if F::HAS_TOP_LEVEL_PROMPT_IDS
            && let Some(first) = choices.first()
            && let Some(ids) = first.get("prompt_token_ids")
        {
            envelope["prompt_token_ids"] = ids.clone();
        }
        envelope["choices"] = choices.into();
        envelope["usage"] = usage.into();
        envelope
    }

    fn usage(&self) -> Value {
        let prompt_tokens: usize = self.streams.iter().map(|stream| stream.prompt.len()).sum();
        let cached_tokens: usize = self.streams.iter().map(|stream| stream.cached_tokens).sum();
        let responses = self.streams.iter().flat_map(|stream| &stream.responses);
        let completion_tokens: usize =
            if self.options.echo_only { 0 } else { responses.map(|response| response.tokens.len()).sum() };
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        })
    }

    /// Writes the choice for the tokens at `positions` of one response. They add `text`, and `reply` is given if they
    /// end the response.
    fn choice(
        &self,
        prompt: usize,
        sample: usize,
        positions: Range<usize>,
        text: &str,
        reply: Option<&Reply>,
    ) -> Value {
        let stream = &self.streams[prompt];
        let options = self.options;
        let choice = Choice {
            tokenizer: &self.tokenizer,
            response: &stream.responses[sample],
            echoed: (options.echo && positions.start == 0).then_some(stream),
            positions: if options.echo_only { 0..0 } else { positions },
            text: if options.echo_only { "" } else { text },
            reply,
            is_chunk: options.stream,
        };
        let finish_reason = reply.map(|reply| {
            if options.echo_only || reply.finish == FinishReason::Length {
                "length"
            } else if choice.tool_calls().is_some() {
                "tool_calls"
            } else {
                "stop"
            }
        });

        let mut fields = json!({"index": prompt * stream.responses.len() + sample, "finish_reason": finish_reason});
        let (content_field, content) = F::content(&choice);
        fields[content_field] = content;
        fields["logprobs"] = if options.log_probs { F::log_probs(&choice) } else { Value::Null };
        if options.token_ids {
            if choice.positions.start == 0 {
                fields["prompt_token_ids"] = stream.prompt[..].into();
            }
            fields["token_ids"] =
                choice.response.tokens[choice.positions].iter().map(|sampled| sampled.token).collect();
        }
        fields
    }
}
