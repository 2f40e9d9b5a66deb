//! Puts an assistant's reasoning where a chat template shows it.
//!
//! Data sets keep reasoning in one of three fields, or in `<think>` tags within the content. Each template reads one of
//! those forms, and some, such as R1-Distill's, cut it out of every finished turn.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::chat::{Chat, MARK, TemplateInputs};
use crate::message::flattened;

pub(crate) const FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
const OPEN: &str = "<think>";
pub(crate) const CLOSE: &str = "</think>";
/// Stand in for the tags, where the template would cut what is between them.
const HIDDEN_OPEN: &str = "RLHF_OPENS_REASONING";
const HIDDEN_CLOSE: &str = "RLHF_CLOSES_REASONING";

/// What a template does with the reasoning of a chat's last turn.
pub(crate) struct ReasoningStyle {
    /// The field that it shows, if any.
    field: Option<&'static str>,
    /// Whether it leaves out reasoning that is in tags.
    cuts_tags: bool,
    /// Whether its model writes reasoning in tags.
    knows_tags: bool,
    /// How a turn's reasoning starts: as the generation prompt does, if that opens it.
    opening: String,
    /// Whether it takes the text beside a call for reasoning, as gpt-oss's does.
    pub drops_remarks: bool,
}

impl ReasoningStyle {
    pub fn of(chat: &Chat) -> Self {
        let user = json!({"role": "user", "content": "?"});
        let render = |reply: Option<Value>| {
            let is_prompt = reply.is_none();
            let messages = [user.clone()].into_iter().chain(reply).collect();
            chat.render(messages, TemplateInputs::default(), is_prompt).unwrap_or_default()
        };
        let shows = |reply: Value| render(Some(reply)).contains(MARK);
        let field = FIELDS.into_iter().find(|field| shows(json!({"role": "assistant", "content": "A", *field: MARK})));
        let prompt = render(None);
        let opened = prompt.rfind(OPEN).map(|at| &prompt[at..]).filter(|end| end.trim_end() == OPEN);
        let call = json!({"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}});
        Self {
            field,
            cuts_tags: !shows(json!({"role": "assistant", "content": format!("{OPEN}{MARK}{CLOSE}A")})),
            knows_tags: chat.mentions(OPEN) || chat.mentions(CLOSE),
            opening: opened.unwrap_or("<think>\n").into(),
            drops_remarks: shows(json!({"role": "assistant", "content": MARK, "tool_calls": [call]})),
        }
    }

    /// Moves each turn's reasoning to the field that the template reads.
    pub fn rename_fields(&self, messages: &mut [Value]) {
        let Some(field) = self.field else { return };
        for message in messages.iter_mut().filter(|message| message["role"] == "assistant") {
            if let Some(reasoning) = take_reasoning(message) {
                message[field] = reasoning.into();
            }
        }
    }

    /// The same for a whole chat, whose last turn keeps its reasoning even where the template would cut it. What is
    /// rendered must then go through [`with_tags`].
    pub fn keep_last(&self, messages: &mut [Value]) -> Result<()> {
        self.rename_fields(messages);
        let Some(last) = messages.iter_mut().rfind(|message| message["role"] == "assistant") else { return Ok(()) };
        let mut content = flattened(&last["content"]);
        if self.field.is_none()
            && let Some(reasoning) = take_reasoning(last)
        {
            ensure!(
                self.knows_tags,
                "the last turn has reasoning in a field, and the chat template has no place for any; put it in the \
                 message's `content` as the model should write it, or set data.chat_template to one for reasoning"
            );
            content = format!("{}{}\n{CLOSE}\n\n{content}", self.opening, reasoning.trim());
            last["content"] = content.as_str().into();
        }
        let Some(reasoning) = in_tags(&content).filter(|_| self.cuts_tags) else { return Ok(()) };
        let rest = &content[reasoning.end + CLOSE.len()..];
        let reasoning = content[reasoning].trim_start();
        match self.field {
            Some(field) if last[field].is_null() => {
                last[field] = reasoning.trim_end().into();
                last["content"] = rest.trim_start().into();
            }
            _ => {
                let shown = format!("{}{reasoning}{CLOSE}{rest}", self.opening);
                last["content"] = shown.replace(OPEN, HIDDEN_OPEN).replace(CLOSE, HIDDEN_CLOSE).into();
            }
        }
        Ok(())
    }
}

/// Puts back the tags that [`ReasoningStyle::keep_last`] hid.
pub(crate) fn with_tags(text: String) -> String {
    if !text.contains(HIDDEN_CLOSE) {
        return text;
    }
    text.replace(HIDDEN_OPEN, OPEN).replace(HIDDEN_CLOSE, CLOSE)
}

/// The reasoning at the start of a turn's content, up to its closing tag. A prompt may have held the opening one.
pub(crate) fn in_tags(content: &str) -> Option<Range<usize>> {
    let end = content.find(CLOSE)?;
    let start = content[..end].trim_start().strip_prefix(OPEN).map_or(0, |rest| end - rest.len());
    Some(start..end)
}

/// The bytes after the reasoning's closing tag, or all of the content.
pub(crate) fn after_tags(content: &str) -> Range<usize> {
    content.find(CLOSE).map_or(0, |at| at + CLOSE.len())..content.len()
}

fn take_reasoning(message: &mut Value) -> Option<String> {
    let fields = message.as_object_mut()?;
    let has_text = |name: &&str| fields.get(*name).and_then(Value::as_str).is_some_and(|text| !text.trim().is_empty());
    let name = FIELDS.into_iter().find(has_text)?;
    let reasoning = fields.shift_remove(name)?;
    // Some servers log the same text under two names.
    fields.retain(|name, value| !FIELDS.contains(&&**name) || *value != reasoning);
    reasoning.as_str().map(Into::into)
}
