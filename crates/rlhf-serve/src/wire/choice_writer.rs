//! Writes a response with `choices`, either as one JSON body or as a stream of chunks.

use std::marker::PhantomData;
use std::sync::Arc;

use rlhf_data::Tokenizer;
use serde_json::{Value, json};

use super::choice::{Choice, ChoiceFormat, ResponseOptions};
use super::choice_params::take_requests;
use super::{Params, RequestContext, ServerEvent, WireFormat, openai_error_body, unix_time};
use crate::error::ApiError;
use crate::generator::FinishReason;
use crate::request::CompletionRequest;
use crate::response_stream::{ResponseDelta, ResponseStream};

pub struct ChoiceWriter<F> {
    options: ResponseOptions,
    tokenizer: Arc<Tokenizer>,
    /// The fields with which the body, or every chunk, starts.
    header: Value,
    /// The index of the prompt whose responses are being streamed.
    current_prompt: usize,
    format: PhantomData<F>,
}

impl<F: ChoiceFormat> WireFormat for ChoiceWriter<F> {
    fn parse(params: &mut Params, context: RequestContext) -> Result<(Vec<CompletionRequest>, Self), ApiError> {
        let (requests, options) = take_requests::<F>(params, &context)?;
        let id = format!("{}-{:032x}", F::ID_PREFIX, rand::random::<u128>());
        let object = if options.stream { F::CHUNK_OBJECT } else { F::OBJECT };
        let header = json!({"id": id, "object": object, "created": unix_time(), "model": context.model_name});
        Ok((requests, Self { options, tokenizer: context.tokenizer, header, current_prompt: 0, format: PhantomData }))
    }

    async fn into_body(self, mut streams: Vec<ResponseStream>) -> Result<Value, ApiError> {
        let mut choices = Vec::new();
        for (prompt, stream) in streams.iter_mut().enumerate() {
            for (index, reply) in stream.replies().await?.into_iter().enumerate() {
                let text = reply.parsed.content.clone();
                let reasoning = reply.parsed.reasoning.clone().unwrap_or_default();
                choices.push(self.choice(
                    stream,
                    prompt,
                    &ResponseDelta { index, text, reasoning, reply: Some(reply) },
                ));
            }
        }
        Ok(self.envelope(choices, Some(self.usage(&streams))))
    }

    async fn next_events(&mut self, streams: &mut [ResponseStream]) -> Result<Option<Vec<ServerEvent>>, ApiError> {
        let Some(stream) = streams.get_mut(self.current_prompt) else { return Ok(None) };
        let mut chunks = Vec::new();
        match stream.next().await? {
            Some(delta) => {
                chunks.push(self.envelope(vec![self.choice(stream, self.current_prompt, &delta)], None).to_string())
            }
            None => self.current_prompt += 1,
        }
        if self.current_prompt == streams.len() {
            if self.options.stream_usage {
                chunks.push(self.envelope(Vec::new(), Some(self.usage(streams))).to_string());
            }
            chunks.push("[DONE]".into());
        }
        Ok(Some(chunks.into_iter().map(|data| ServerEvent { name: None, data }).collect()))
    }

    fn error_body(error: &ApiError) -> Value {
        openai_error_body(error)
    }

    fn error_event(&mut self, error: &ApiError) -> ServerEvent {
        ServerEvent { name: None, data: openai_error_body(error).to_string() }
    }
}

impl<F: ChoiceFormat> ChoiceWriter<F> {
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

    fn usage(&self, streams: &[ResponseStream]) -> Value {
        let prompt_tokens: usize = streams.iter().map(|stream| stream.prompt.len()).sum();
        let cached_tokens: usize = streams.iter().map(|stream| stream.cached_tokens).sum();
        let responses = streams.iter().flat_map(|stream| &stream.responses);
        let completion_tokens: usize =
            if self.options.echo_only { 0 } else { responses.map(|response| response.tokens.len()).sum() };
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        })
    }

    /// Writes the choice for a whole response, or in a stream for its last token.
    fn choice(&self, stream: &ResponseStream, prompt: usize, delta: &ResponseDelta) -> Value {
        let sample = delta.index;
        let reply = delta.reply.as_ref();
        let length = stream.responses[sample].tokens.len();
        let positions = if self.options.stream { length - 1..length } else { 0..length };
        let options = self.options;
        let choice = Choice {
            tokenizer: &self.tokenizer,
            response: &stream.responses[sample],
            echoed: (options.echo && positions.start == 0).then_some(stream),
            positions: if options.echo_only { 0..0 } else { positions },
            text: if options.echo_only { "" } else { &delta.text },
            reasoning: &delta.reasoning,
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
