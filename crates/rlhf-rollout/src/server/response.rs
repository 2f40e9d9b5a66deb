//! Writes answers in the form of OpenAI's API: whole, or as a stream of chunks.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use rlhf_data::{Call, Tokenizer};
use serde_json::{Map, Value, json};

use super::request::Form;
use crate::completion::{Answer, Draft, Finish, Refusal, Reply, Update};

pub struct Response {
    form: Form,
    tokenizer: Arc<Tokenizer>,
    /// What the whole and every chunk start with.
    heading: Value,
    /// One for each prompt.
    answers: Vec<Answer>,
    /// Of a stream: the answer that is being sent, and the chunks that are ready.
    current: usize,
    ready: VecDeque<Value>,
}

pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

pub fn error(Refusal { status, code, param, message }: &Refusal) -> Value {
    let kind = match status {
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
}

impl Response {
    pub fn new(form: Form, answers: Vec<Answer>, model: &str, tokenizer: Arc<Tokenizer>) -> Self {
        let (prefix, object) = match form {
            Form { is_chat: false, .. } => ("cmpl", "text_completion"),
            Form { streams: true, .. } => ("chatcmpl", "chat.completion.chunk"),
            _ => ("chatcmpl", "chat.completion"),
        };
        let id = format!("{prefix}-{:032x}", rand::random::<u128>());
        let heading = json!({"id": id, "object": object, "created": now(), "model": model});
        Self { form, tokenizer, heading, answers, current: 0, ready: VecDeque::new() }
    }

    pub async fn whole(mut self) -> Result<Value, Refusal> {
        let mut choices = Vec::new();
        for at in 0..self.answers.len() {
            for (index, reply) in self.answers[at].replies().await?.iter().enumerate() {
                choices.push(self.choice([at, index], 0..reply.tokens.len(), &reply.parsed.content, Some(reply)));
            }
        }
        Ok(self.with(choices, Some(self.usage())))
    }

    /// `None` after the last.
    pub async fn next_chunk(&mut self) -> Result<Option<Value>, Refusal> {
        while self.ready.is_empty() && self.current < self.answers.len() {
            let Some(Update { index, text, reply }) = self.answers[self.current].next().await? else {
                self.current += 1;
                let is_due = self.current == self.answers.len() && self.form.streams_usage;
                self.ready.extend(is_due.then(|| self.with(Vec::new(), Some(self.usage()))));
                continue;
            };
            let count = self.answers[self.current].drafts[index].tokens.len();
            let choice = self.choice([self.current, index], count - 1..count, &text, reply.as_ref());
            self.ready.push_back(self.with(vec![choice], None));
        }
        Ok(self.ready.pop_front())
    }

    fn with(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let mut whole = self.heading.clone();
        // vLLM has a chat's at the top.
        if let Some(ids) = choices.first().and_then(|first| first.get("prompt_token_ids")).filter(|_| self.form.is_chat)
        {
            whole["prompt_token_ids"] = ids.clone();
        }
        (whole["choices"], whole["usage"]) = (choices.into(), usage.into());
        whole
    }

    fn usage(&self) -> Value {
        let sum = |count: fn(&Answer) -> usize| self.answers.iter().map(count).sum::<usize>();
        let prompt = sum(|it| it.prompt.len());
        let completion = sum(|it| it.drafts.iter().map(|it| it.tokens.len()).sum());
        let completion = if self.form.only_echoes { 0 } else { completion };
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(|it| it.cached_tokens)},
        })
    }

    /// For some `tokens` of one answer's response, which add `text`; with its `reply` if they end it.
    fn choice(&self, [at, index]: [usize; 2], tokens: Range<usize>, text: &str, reply: Option<&Reply>) -> Value {
        let answer @ Answer { prompt, drafts, .. } = &self.answers[at];
        let Form { is_chat, streams, echoes, only_echoes, .. } = self.form;
        let echoes = echoes && tokens.start == 0;
        let (tokens, text) = if only_echoes { (0..0, "") } else { (tokens, text) };
        let calls = reply.and_then(|reply| reply.message["tool_calls"].as_array());
        let finish_reason = reply.map(|reply| match reply.finish {
            _ if only_echoes => "length",
            Finish::Length => "length",
            _ if calls.is_some() => "tool_calls",
            _ => "stop",
        });
        let mut choice = json!({"index": at * drafts.len() + index, "finish_reason": finish_reason});
        if is_chat {
            let mut message = json!({"content": Some(text).filter(|text| !text.is_empty() || calls.is_none())});
            if tokens.start == 0 {
                message["role"] = "assistant".into();
            }
            if let Some(reasoning) = reply.and_then(|reply| reply.parsed.reasoning.as_deref()) {
                message["reasoning_content"] = reasoning.into();
            }
            if let Some(calls) = calls {
                let written = reply.into_iter().flat_map(|reply| reply.parsed.calls.iter().flatten());
                let calls = calls.iter().zip(written).enumerate();
                message["tool_calls"] =
                    calls.map(|(at, (call, written))| on_the_wire(call, written, streams.then_some(at))).collect();
            }
            choice[if streams { "delta" } else { "message" }] = message;
        } else {
            let echo = if echoes { self.tokenizer.decode(prompt).unwrap_or_default() } else { String::new() };
            choice["text"] = (echo + text).into();
        }
        let log_probs = || self.log_probs(echoes.then_some(answer), &drafts[index], tokens.clone());
        choice["logprobs"] = self.form.has_log_probs.then(log_probs).into();
        if self.form.has_token_ids {
            if tokens.start == 0 {
                choice["prompt_token_ids"] = prompt[..].into();
            }
            choice["token_ids"] = drafts[index].tokens[tokens].iter().map(|drawn| drawn.token).collect();
        }
        choice
    }

    /// Of these `tokens`, after those of the prompt of any `echoed` answer.
    fn log_probs(&self, echoed: Option<&Answer>, draft: &Draft, tokens: Range<usize>) -> Value {
        let text = |token: u32| self.tokenizer.decode_after(&[token], &[token]).unwrap_or_default();
        let drawn = || draft.tokens[tokens.clone()].iter().map(|drawn| (drawn.token, drawn.stats.log_prob));
        let alternatives = &draft.alternatives[tokens.clone()];
        if !self.form.is_chat {
            let top = |all: &Vec<(u32, f32)>| {
                all.iter().rev().map(|&(token, p)| (text(token), p.into())).collect::<Map<_, _>>()
            };
            let prompt = echoed.into_iter().flat_map(|answer| {
                // Nothing predicts the first token.
                let scores = answer.prompt_log_probs.iter().map(|(log_prob, all)| Some((*log_prob, all)));
                answer.prompt.iter().copied().zip([None].into_iter().chain(scores))
            });
            let response = drawn().zip(alternatives).map(|((token, log_prob), all)| (token, Some((log_prob, all))));
            let column = |(token, scores): (u32, Option<(f32, _)>)| {
                (text(token), scores.map(|it| it.0), scores.map(|it| top(it.1)))
            };
            let (texts, log_probs, top): (Vec<_>, Vec<_>, Vec<_>) = prompt.chain(response).map(column).collect();
            return json!({"tokens": texts, "token_logprobs": log_probs, "top_logprobs": top});
        }
        let entry = |(token, log_prob): (u32, f32)| {
            let text = text(token);
            // Part of a character has no bytes that decoding could give.
            let bytes = (!text.contains(char::REPLACEMENT_CHARACTER)).then_some(text.as_bytes());
            json!({"token": text, "logprob": log_prob, "bytes": bytes})
        };
        let place = |(drawn, alternatives): (_, &Vec<(u32, f32)>)| {
            let mut place = entry(drawn);
            place["top_logprobs"] = alternatives.iter().copied().map(entry).collect();
            place
        };
        json!({"content": drawn().zip(alternatives).map(place).collect::<Vec<_>>()})
    }
}

fn on_the_wire(call: &Value, written: &Call, index: Option<usize>) -> Value {
    let mut call = call.clone();
    call["function"]["arguments"] = written.arguments_json.as_str().into();
    if let Some(index) = index {
        call["index"] = index.into();
    }
    call
}
