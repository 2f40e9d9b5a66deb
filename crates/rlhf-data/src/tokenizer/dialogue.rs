//! What a conversation that grows needs of a tokenizer: how its template writes calls, the tokens between two turns,
//! and a turn's text as it arrives.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tokenizers::step_decode_stream;

use super::Tokenizer;
use crate::calls::{CALL_FORMATS, Call, CallFormat};
use crate::chat::{MARK, TemplateInputs};

/// Mistral's templates ask for nine letters or digits.
const CALL_ID: &str = "call00000";

/// A text that is decoded a token at a time. It holds back a character until that is whole.
#[derive(Default)]
pub struct TextStream {
    pub text: String,
    ids: Vec<u32>,
    prefix: String,
    prefix_index: usize,
}

fn call_of(name: &str, arguments: Value) -> Call {
    let arguments_json = arguments.to_string();
    Call { name: name.into(), arguments: serde_json::from_value(arguments).unwrap_or_default(), arguments_json }
}

impl Tokenizer {
    /// The format in which its template writes calls; `None` if it leaves them out.
    pub fn call_format(&self) -> Result<Option<&'static CallFormat>> {
        let properties =
            json!({"text": {"type": "string", "description": "A"}, "n": {"type": "integer", "description": "B"}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["text", "n"]});
        let tools =
            [json!({"type": "function", "function": {"name": "probe", "description": "C", "parameters": parameters}})];
        let call = call_of("probe", json!({"text": MARK, "n": 3}));
        let user = json!({"role": "user", "content": "?"});
        let reply = json!({"role": "assistant", "content": "", "tool_calls": [call.to_json(CALL_ID)]});
        let prompt = self.chat.render(vec![user.clone()], TemplateInputs::with_tools(&tools), true)?;
        let whole = self.chat.render(vec![user, reply], TemplateInputs::with_tools(&tools), false)?;
        let Some(mark) = whole.find(MARK) else { return Ok(None) };
        let start =
            if whole.starts_with(&prompt) { prompt.len() } else { whole[..mark].rfind('?').map_or(0, |at| at + 1) };
        // The turn's closer follows the call, which ends with a tag, a brace or a bracket.
        let turns = || whole[mark..].match_indices(['>', '}', ']']).map(|(at, _)| &whole[start..=mark + at]);
        let reads =
            |format: &&CallFormat| turns().any(|turn| format.parse(turn, &tools, false).calls == [Ok(call.clone())]);
        match CALL_FORMATS.iter().find(reads) {
            None => bail!("it writes a call as {:?}, a format that rlhf cannot read", &whole[start..]),
            found => Ok(found),
        }
    }

    /// The tokens from an assistant's turn up to its next: what closes the turn, unless it `has_ended` with an end
    /// token, and then the `added` messages. They come from a stand-in chat, since a template may rewrite earlier
    /// turns. Of messages that are far past `limit` tokens, not all is tokenized.
    pub fn seam(
        &self,
        reply: &Value,
        has_ended: bool,
        added: &[Value],
        inputs: TemplateInputs,
        limit: usize,
    ) -> Result<Vec<u32>> {
        self.seam_of(reply, has_ended, added, inputs, limit).or_else(|error| {
            // Mistral's older templates insist on ids, which TRL's and verl's results lack.
            let mut added = added.to_vec();
            for (at, result) in added.iter_mut().take_while(|message| message["role"] == "tool").enumerate() {
                if result["tool_call_id"].is_null() {
                    result["tool_call_id"] = reply["tool_calls"][at]["id"].as_str().unwrap_or(CALL_ID).into();
                }
            }
            self.seam_of(reply, has_ended, &added, inputs, limit).map_err(|_| error)
        })
    }

    fn seam_of(
        &self,
        reply: &Value,
        has_ended: bool,
        added: &[Value],
        inputs: TemplateInputs,
        limit: usize,
    ) -> Result<Vec<u32>> {
        let results = added.iter().take_while(|message| message["role"] == "tool");
        let call = |(result, made): (&Value, &Value)| {
            let name = result["name"].as_str().or(made["function"]["name"].as_str()).unwrap_or("unknown");
            call_of(name, json!({"text": MARK})).to_json(result["tool_call_id"].as_str().unwrap_or(CALL_ID))
        };
        let calls: Vec<Value> = results.zip((0..).map(|at| &reply["tool_calls"][at])).map(call).collect();
        let after_mark = |reply: Value, marks: usize| {
            let chat = [json!({"role": "user", "content": "?"}), reply].into_iter().chain(added.iter().cloned());
            let text = self.chat.render(chat.collect(), inputs, true)?;
            text.splitn(marks + 1, MARK).nth(marks).map(|rest| self.encode_start(rest, limit)).transpose()
        };
        let is_end = |id: &u32| self.end_tokens.contains(id);
        let calling = json!({"role": "assistant", "content": "", "tool_calls": calls});
        if !calls.is_empty()
            && let Some(ids) = after_mark(calling, calls.len())?
        {
            // The rest of the last call comes first.
            let closer = ids
                .iter()
                .position(is_end)
                .context("no end token follows a call; name it in generation_config.json")?;
            return Ok(ids[closer + usize::from(has_ended)..].into());
        }
        let ids = after_mark(json!({"role": "assistant", "content": MARK}), 1)?
            .context("it leaves out the assistant's turn")?;
        let closer = ids.iter().position(|&id| self.decode_all(&[id]).is_ok_and(|text| !text.trim().is_empty()));
        let closer = closer.filter(|&at| has_ended && (is_end(&ids[at]) || self.special_token(ids[at]).is_some()));
        Ok(ids[closer.map_or(0, |at| at + 1)..].into())
    }

    /// Its text, if it is one.
    pub fn special_token(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id).filter(|token| self.inner.get_added_vocabulary().is_special_token(token))
    }

    /// Where a token changes the text before it, the stream stalls; decoding the whole then gives the rest.
    pub fn decode_next(&self, TextStream { text, ids, prefix, prefix_index }: &mut TextStream, id: u32) {
        text.extend(step_decode_stream(&self.inner, vec![id], false, ids, prefix, prefix_index).ok().flatten());
    }

    /// What `ids` add to the text of the tokens `before` them. Some decoders drop a first token's space.
    pub fn decode_after(&self, before: &[u32], ids: &[u32]) -> Result<String> {
        let whole = self.decode_all(&[before, ids].concat())?;
        whole.strip_prefix(&self.decode_all(before)?).map_or_else(|| self.decode_all(ids), |added| Ok(added.into()))
    }
}
