//! One response as text and calls, while it grows and once it has ended.

use std::sync::Arc;

use anyhow::Result;
use rlhf_data::{CallFormat, Parsed, TextStream, Tokenizer, before_any, stable_hash};
use rlhf_model::{Alternatives, SampledToken};
use serde_json::{Value, json};

use super::generator::Finish;

#[derive(Clone)]
pub struct Reply {
    pub tokens: Vec<SampledToken>,
    pub finish: Finish,
    pub parsed: Parsed,
    /// As a template takes it, with the calls that could be read.
    pub message: Value,
}

/// How a request's tokens become text.
pub struct Reader {
    pub tokenizer: Arc<Tokenizer>,
    /// If calls are expected: how they are written, and the tools' schemas.
    pub calls: Option<(&'static CallFormat, Vec<Value>)>,
    pub most_calls: usize,
    /// The text ends before the first of these.
    pub stop: Vec<String>,
    /// The prompt's last token, if the response goes on with its text.
    pub before: Vec<u32>,
    /// Makes the calls' ids differ between turns, and repeat between runs.
    pub prompt_hash: u64,
}

/// A response in the making.
#[derive(Default)]
pub struct Draft {
    pub tokens: Vec<SampledToken>,
    pub alternatives: Vec<Alternatives>,
    stream: TextStream,
    /// The bytes of content that have been handed on.
    shown: usize,
}

impl Reader {
    fn is_text(&self, token: u32) -> bool {
        let is_marker = |text: String| self.calls.as_ref().is_some_and(|(format, _)| format.has_marker(&text));
        self.tokenizer.special_token(token).is_none_or(is_marker)
    }

    /// The content that an unfinished response's last token adds. What may yet become a call or a stop text waits.
    pub fn grown(&self, Draft { tokens, stream, shown, .. }: &mut Draft) -> String {
        if tokens.len() == 1 {
            self.before.iter().for_each(|&token| self.tokenizer.decode_next(stream, token));
            stream.text.clear();
        }
        if let Some(last) = tokens.last().filter(|last| self.is_text(last.token)) {
            self.tokenizer.decode_next(stream, last.token);
        }
        let text = self.stop.iter().map(|stop| before_any(&stream.text, stop)).min().unwrap_or(&stream.text);
        let text = self.calls.as_ref().map_or(text.into(), |(format, _)| format.settled(text));
        let new = text.get(*shown..).unwrap_or_default();
        *shown += new.len();
        new.into()
    }

    /// Also gives the content that has not been handed on.
    pub fn finish(&self, draft: &Draft, finish: Finish) -> Result<(Reply, String)> {
        let said = &draft.tokens[..draft.tokens.len() - usize::from(finish == Finish::EndToken)];
        let ids: Vec<u32> = said.iter().map(|drawn| drawn.token).filter(|&token| self.is_text(token)).collect();
        let mut text = self.tokenizer.decode_after(&self.before, &ids)?;
        text.truncate(self.stop.iter().filter_map(|stop| text.find(stop)).min().unwrap_or(text.len()));
        let mut parsed = match &self.calls {
            Some((format, tools)) => format.parse(&text, tools, finish == Finish::Length),
            None => Parsed { content: text, ..Parsed::default() },
        };
        parsed.calls.truncate(self.most_calls);

        // Nine letters or digits, which Mistral's templates ask for.
        let hash = self.prompt_hash ^ stable_hash(ids);
        let id = |at: u64| format!("{:09x}", hash.wrapping_add(at) % (1 << 36));
        let calls: Vec<Value> =
            parsed.calls.iter().flatten().zip(0..).map(|(call, at)| call.to_json(&id(at))).collect();
        let mut message = json!({"role": "assistant", "content": parsed.content});
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        let rest = parsed.content.get(draft.shown..).unwrap_or_default().into();
        Ok((Reply { tokens: draft.tokens.clone(), finish, parsed, message }, rest))
    }
}
