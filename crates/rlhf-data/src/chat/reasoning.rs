//! Moves an assistant's reasoning to where the chat template expects it.
//!
//! Datasets keep reasoning in one of three fields, or in `<think>` tags within the content. Each template reads one of
//! those forms, and some, such as R1-Distill's, strip reasoning from every finished turn.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::message::content_text;

pub(crate) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
pub(crate) const OPEN_TAG: &str = "<think>";
pub(crate) const CLOSE_TAG: &str = "</think>";
/// These replace the tags during rendering, so that the template does not strip the reasoning between them.
const HIDDEN_OPEN: &str = "RLHF_OPENS_REASONING";
const HIDDEN_CLOSE: &str = "RLHF_CLOSES_REASONING";

/// Where the reasoning of a reply begins, for a model that reasons between tags.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReasoningStart {
    Never,
    /// The generation prompt ends with the opening tag.
    InPrompt,
    /// The reply may start with the opening tag.
    Optional,
}

impl ReasoningStart {
    /// Splits a reply into its reasoning and the rest. If the reply `is_growing`, what may yet become a tag is left
    /// out.
    pub fn split(self, text: &str, is_growing: bool) -> (Option<&str>, &str) {
        let inside = match (self, text.trim_start().strip_prefix(OPEN_TAG)) {
            (Self::Never, _) => return (None, text),
            (_, Some(inside)) => inside,
            (Self::InPrompt, None) => text,
            (Self::Optional, None) if is_growing && OPEN_TAG.starts_with(text.trim_start()) => return (None, ""),
            (Self::Optional, None) => return (None, text),
        };
        let unclosed = if is_growing { crate::before_marker(inside, CLOSE_TAG) } else { inside };
        let (reasoning, rest) = inside.split_once(CLOSE_TAG).unwrap_or((unclosed, ""));
        (Some(reasoning.trim()).filter(|reasoning| !reasoning.is_empty()), rest.trim_start())
    }

    /// Whether a special token with this text must be kept when the reply is decoded.
    pub fn has_marker(self, token: &str) -> bool {
        self != Self::Never && [OPEN_TAG, CLOSE_TAG].contains(&token)
    }
}

/// How a template treats the reasoning of a chat's last turn.
pub(crate) struct ReasoningStyle {
    /// The reasoning field that the template renders, if any.
    pub field: Option<&'static str>,
    pub strips_tagged_reasoning: bool,
    /// Whether the template mentions the tags, which means that its model reasons in them.
    pub uses_tags: bool,
    /// The text that opens a turn's reasoning. If the generation prompt opens it, this is the same text.
    pub opening: String,
    /// Whether the template renders the text beside a tool call in the last turn. If it drops such text from earlier
    /// turns, as gpt-oss's does, it is treating that text as reasoning.
    pub shows_text_beside_last_call: bool,
}

impl ReasoningStyle {
    /// Moves each turn's reasoning to the field that the template reads.
    pub fn rename_fields(&self, messages: &mut [Value]) {
        let Some(field) = self.field else { return };
        for message in messages.iter_mut().filter(|message| message["role"] == "assistant") {
            if let Some(reasoning) = take_reasoning(message) {
                message[field] = reasoning.into();
            }
        }
    }

    /// Does [`Self::rename_fields`], and makes the last turn keep its reasoning even if the template would strip it.
    /// The rendered text must then go through [`restore_tags`].
    pub fn keep_last_reasoning(&self, messages: &mut [Value]) -> Result<()> {
        self.rename_fields(messages);
        let Some(last) = messages.iter_mut().rfind(|message| message["role"] == "assistant") else { return Ok(()) };
        let mut content = content_text(&last["content"]);
        if self.field.is_none()
            && let Some(reasoning) = take_reasoning(last)
        {
            ensure!(
                self.uses_tags,
                "the last turn has reasoning in a field, and the chat template has no place for any; put it in the \
                 message's `content` as the model should write it, or set data.chat_template to one for reasoning"
            );
            content = format!("{}{}\n{CLOSE_TAG}\n\n{content}", self.opening, reasoning.trim());
            last["content"] = content.as_str().into();
        }
        let Some(reasoning) = tagged_range(&content).filter(|_| self.strips_tagged_reasoning) else { return Ok(()) };
        let rest = &content[reasoning.end + CLOSE_TAG.len()..];
        let reasoning = content[reasoning].trim_start();
        match self.field {
            Some(field) if last[field].is_null() => {
                last[field] = reasoning.trim_end().into();
                last["content"] = rest.trim_start().into();
            }
            _ => {
                let shown = format!("{}{reasoning}{CLOSE_TAG}{rest}", self.opening);
                last["content"] = shown.replace(OPEN_TAG, HIDDEN_OPEN).replace(CLOSE_TAG, HIDDEN_CLOSE).into();
            }
        }
        Ok(())
    }
}

/// Restores the tags that [`ReasoningStyle::keep_last_reasoning`] hid.
pub(crate) fn restore_tags(text: String) -> String {
    if !text.contains(HIDDEN_CLOSE) {
        return text;
    }
    text.replace(HIDDEN_OPEN, OPEN_TAG).replace(HIDDEN_CLOSE, CLOSE_TAG)
}

/// Returns the byte range of the reasoning at the start of a turn's content. The opening tag may be missing, because it
/// may have been part of the prompt.
pub(crate) fn tagged_range(content: &str) -> Option<Range<usize>> {
    let end = content.find(CLOSE_TAG)?;
    let start = content[..end].trim_start().strip_prefix(OPEN_TAG).map_or(0, |rest| end - rest.len());
    Some(start..end)
}

/// Returns the byte range after the closing tag, or of the whole content if it has no reasoning.
pub(crate) fn answer_range(content: &str) -> Range<usize> {
    content.find(CLOSE_TAG).map_or(0, |at| at + CLOSE_TAG.len())..content.len()
}

/// Removes and returns the first reasoning field that is not blank.
fn take_reasoning(message: &mut Value) -> Option<String> {
    let fields = message.as_object_mut()?;
    let has_text = |name: &&str| fields.get(*name).and_then(Value::as_str).is_some_and(|text| !text.trim().is_empty());
    let name = REASONING_FIELDS.into_iter().find(has_text)?;
    let reasoning = fields.shift_remove(name)?;
    // Some servers log the same text under two names.
    fields.retain(|name, value| !REASONING_FIELDS.contains(&&**name) || *value != reasoning);
    reasoning.as_str().map(Into::into)
}
