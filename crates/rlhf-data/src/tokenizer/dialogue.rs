//! Tokenizer support for multi-turn episodes: detects the template's tool call format, and finds the tokens that go
//! between two of the assistant's turns.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::Tokenizer;
use crate::calls::{CALL_FORMATS, ToolCall, ToolCallFormat};
use crate::chat::reasoning::{ReasoningStart, ReasoningStyle};
use crate::chat::{SENTINEL, TemplateInputs};

/// Mistral's templates require call ids of nine letters or digits.
const PLACEHOLDER_CALL_ID: &str = "call00000";

fn probe_call(name: &str, arguments: Value) -> ToolCall {
    let arguments_json = arguments.to_string();
    ToolCall { name: name.into(), arguments: serde_json::from_value(arguments).unwrap_or_default(), arguments_json }
}

/// Builds a placeholder call for each tool result at the start of `added`, with the sentinel as its argument.
fn placeholder_calls(reply: &Value, added: &[Value]) -> Vec<Value> {
    let mut calls = Vec::new();
    for (at, result) in added.iter().take_while(|message| message["role"] == "tool").enumerate() {
        let called_name = reply["tool_calls"][at]["function"]["name"].as_str();
        let name = result["name"].as_str().or(called_name).unwrap_or("unknown");
        let id = result["tool_call_id"].as_str().unwrap_or(PLACEHOLDER_CALL_ID);
        calls.push(probe_call(name, json!({"text": SENTINEL})).to_json(id));
    }
    calls
}

impl Tokenizer {
    /// Finds where the reasoning of a reply to this chat prompt begins.
    pub fn reasoning_start(&self, prompt: &[u32]) -> Result<ReasoningStart> {
        /// A tag and the white space after it take at most this many tokens.
        const TAIL_TOKENS: usize = 32;
        let tail = self.decode_with_special_tokens(&prompt[prompt.len().saturating_sub(TAIL_TOKENS)..])?;
        let &ReasoningStyle { tags, uses_tags, .. } = self.chat.reasoning();
        Ok(match tail.trim_end() {
            tail if tail.ends_with(tags.open) => ReasoningStart::InPrompt(tags),
            tail if tail.ends_with(tags.close) || !uses_tags => ReasoningStart::Never,
            _ => ReasoningStart::Optional(tags),
        })
    }

    /// Detects the format in which the template writes tool calls. Returns `None` if the template omits them.
    pub fn call_format(&self) -> Result<Option<&'static ToolCallFormat>> {
        let properties =
            json!({"text": {"type": "string", "description": "A"}, "n": {"type": "integer", "description": "B"}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["text", "n"]});
        let tools =
            [json!({"type": "function", "function": {"name": "probe", "description": "C", "parameters": parameters}})];
        let call = probe_call("probe", json!({"text": SENTINEL, "n": 3}));
        let user = json!({"role": "user", "content": "?"});
        let reply = json!({"role": "assistant", "content": "", "tool_calls": [call.to_json(PLACEHOLDER_CALL_ID)]});
        let prompt = self.chat.render(vec![user.clone()], TemplateInputs::with_tools(&tools), true)?;
        let whole = self.chat.render(vec![user, reply], TemplateInputs::with_tools(&tools), false)?;
        let Some(sentinel_at) = whole.find(SENTINEL) else { return Ok(None) };
        let start = if whole.starts_with(&prompt) {
            prompt.len()
        } else {
            whole[..sentinel_at].rfind('?').map_or(0, |at| at + 1)
        };
        // The end-of-turn token follows the call, and a call ends with `>`, `}` or `]`, so each such prefix is tried.
        let turns =
            || whole[sentinel_at..].match_indices(['>', '}', ']']).map(|(at, _)| &whole[start..=sentinel_at + at]);
        let parses_call = |format: &&ToolCallFormat| {
            turns().any(|turn| format.parse(turn, &tools, false).calls == [Ok(call.clone())])
        };
        match CALL_FORMATS.iter().find(parses_call) {
            None => bail!("it writes a call as {:?}, a format that rlhf cannot read", &whole[start..]),
            found => Ok(found),
        }
    }

    /// Returns the tokens between the assistant's `reply` and its next turn: the end-of-turn token, unless the reply
    /// `has_ended` with one, then the `added` messages and the generation prompt.
    ///
    /// The tokens come from rendering a placeholder chat, because a template may rewrite the real chat's earlier turns.
    /// Messages far longer than `limit` tokens are not tokenized in full.
    pub fn tokens_between_turns(
        &self,
        reply: &Value,
        has_ended: bool,
        added: &[Value],
        inputs: TemplateInputs,
        limit: usize,
    ) -> Result<Vec<u32>> {
        let error = match self.probe_between_turns(reply, has_ended, added, inputs, limit) {
            Ok(ids) => return Ok(ids),
            Err(error) => error,
        };
        // Mistral's older templates require call ids, which tool results from TRL and verl lack.
        let mut added = added.to_vec();
        for (at, result) in added.iter_mut().take_while(|message| message["role"] == "tool").enumerate() {
            if result["tool_call_id"].is_null() {
                result["tool_call_id"] = reply["tool_calls"][at]["id"].as_str().unwrap_or(PLACEHOLDER_CALL_ID).into();
            }
        }
        self.probe_between_turns(reply, has_ended, &added, inputs, limit).map_err(|_| error)
    }

    fn probe_between_turns(
        &self,
        reply: &Value,
        has_ended: bool,
        added: &[Value],
        inputs: TemplateInputs,
        limit: usize,
    ) -> Result<Vec<u32>> {
        // Renders a chat around a placeholder reply that contains `sentinels` sentinels, and encodes what follows them.
        let encode_after_sentinels = |placeholder: Value, sentinels: usize| {
            let mut chat = vec![json!({"role": "user", "content": "?"}), placeholder];
            chat.extend_from_slice(added);
            let text = self.chat.render(chat, inputs, true)?;
            let rest = text.splitn(sentinels + 1, SENTINEL).nth(sentinels);
            rest.map(|rest| self.encode_start(rest, limit)).transpose()
        };
        let is_end = |id: &u32| self.end_tokens.contains(id);

        let calls = placeholder_calls(reply, added);
        if !calls.is_empty() {
            let placeholder = json!({"role": "assistant", "content": "", "tool_calls": calls});
            if let Some(ids) = encode_after_sentinels(placeholder, calls.len())? {
                // The ids begin with the rest of the last call, which is skipped.
                let turn_end = ids.iter().position(is_end);
                let turn_end = turn_end.context("no end token follows a call; name it in generation_config.json")?;
                return Ok(ids[turn_end + usize::from(has_ended)..].into());
            }
        }

        let placeholder = json!({"role": "assistant", "content": SENTINEL});
        let ids = encode_after_sentinels(placeholder, 1)?.context("it leaves out the assistant's turn")?;
        let is_visible = |&id: &u32| self.decode_with_special_tokens(&[id]).is_ok_and(|text| !text.trim().is_empty());
        // If the model generated its own end token, the template's is skipped, with any white space before it.
        if has_ended
            && let Some(at) = ids.iter().position(is_visible)
            && (is_end(&ids[at]) || self.special_token(ids[at]).is_some())
        {
            return Ok(ids[at + 1..].into());
        }
        Ok(ids)
    }
}
