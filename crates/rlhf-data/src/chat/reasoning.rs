//! Moves an assistant's reasoning to where the chat template expects it.
//!
//! Datasets keep reasoning in one of three fields, or between tags within the content. Each template reads one of those
//! forms, and some, such as R1-Distill's, strip reasoning from every finished turn.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::message::content_text;

pub(crate) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
/// This is put inside the tags during rendering, so that the template does not strip the reasoning between them.
const TAG_BREAKER: &str = "RLHF_HIDES_THIS_TAG";

/// The text that a family of models writes around its reasoning.
#[derive(Debug, PartialEq)]
pub struct ReasoningTags {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
    /// The end of `open` that is ordinary text, after what may be a special token.
    label: &'static str,
    /// The white space that the family's template writes after `open`, before `close`, and after `close`.
    spaces: [&'static str; 3],
}

pub(crate) static THINK: ReasoningTags =
    ReasoningTags { open: "<think>", close: "</think>", label: "", spaces: ["\n", "\n", "\n\n"] };
static GEMMA4: ReasoningTags =
    ReasoningTags { open: "<|channel>thought", close: "<channel|>", label: "thought", spaces: ["\n", "\n", ""] };
static MISTRAL: ReasoningTags = ReasoningTags { open: "[THINK]", close: "[/THINK]", label: "", spaces: [""; 3] };
pub(crate) static REASONING_TAGS: [&ReasoningTags; 3] = [&THINK, &GEMMA4, &MISTRAL];

impl ReasoningTags {
    /// The opening tag, split into what may be a special token and the text after it.
    pub(crate) fn open_parts(&self) -> [&'static str; 2] {
        [&self.open[..self.open.len() - self.label.len()], self.label]
    }

    /// The opening tag with the white space that usually follows it.
    pub(crate) fn opening(&self) -> String {
        format!("{}{}", self.open, self.spaces[0])
    }

    /// Returns the byte range of the reasoning at the start of a turn's content. The opening tag may be missing,
    /// because it may have been part of the prompt.
    pub(crate) fn reasoning_range(&self, content: &str) -> Option<Range<usize>> {
        let end = content.find(self.close)?;
        let start = content[..end].trim_start().strip_prefix(self.open).map_or(0, |rest| end - rest.len());
        Some(start..end)
    }

    /// Returns the byte range after the closing tag, or of the whole content if it has no reasoning.
    pub(crate) fn answer_range(&self, content: &str) -> Range<usize> {
        content.find(self.close).map_or(0, |at| at + self.close.len())..content.len()
    }

    /// Makes the tags in `text` unrecognizable, until [`restore_tags`] is called.
    fn hide(&self, text: String) -> String {
        let hide = |text: String, tag: &str| text.replace(tag, &format!("{}{TAG_BREAKER}{}", &tag[..1], &tag[1..]));
        hide(hide(text, self.open), self.close)
    }
}

/// Where the reasoning of a reply begins, for a model that reasons between tags.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReasoningStart {
    Never,
    /// The generation prompt ends with the opening tag.
    InPrompt(&'static ReasoningTags),
    /// The reply may start with the opening tag.
    Optional(&'static ReasoningTags),
}

impl ReasoningStart {
    fn tags(self) -> Option<&'static ReasoningTags> {
        match self {
            Self::Never => None,
            Self::InPrompt(tags) | Self::Optional(tags) => Some(tags),
        }
    }

    /// Whether the reasoning can stay in a reply's content. `<think>` is ordinary text there, but the other tags are
    /// special tokens, without which the reasoning would run into the answer.
    pub fn can_stay_in_content(self) -> bool {
        self.tags().is_none_or(|tags| *tags == THINK)
    }

    /// Splits a reply into its reasoning and the rest. If the reply `is_growing`, what may yet become a tag is left
    /// out.
    pub fn split(self, text: &str, is_growing: bool) -> (Option<&str>, &str) {
        let Some(ReasoningTags { open, close, .. }) = self.tags() else { return (None, text) };
        let inside = match (self, text.trim_start().strip_prefix(open)) {
            (_, Some(inside)) => inside,
            (Self::InPrompt(_), None) => text,
            _ if is_growing && open.starts_with(text.trim_start()) => return (None, ""),
            _ => return (None, text),
        };
        let unclosed = if is_growing { crate::before_marker(inside, close) } else { inside };
        let (reasoning, rest) = inside.split_once(close).unwrap_or((unclosed, ""));
        (Some(reasoning.trim()).filter(|reasoning| !reasoning.is_empty()), rest.trim_start())
    }

    /// Whether a special token with this text must be kept when the reply is decoded.
    pub fn has_marker(self, token: &str) -> bool {
        self.tags().is_some_and(|tags| [tags.open_parts()[0], tags.close].contains(&token))
    }
}

/// How a template treats the reasoning of a chat's last turn.
pub(crate) struct ReasoningStyle {
    /// The reasoning field that the template renders, if any.
    pub field: Option<&'static str>,
    /// The same for a turn with tool calls. Gemma 4's earlier templates render the reasoning of no other turn.
    pub field_beside_calls: Option<&'static str>,
    /// The tags that the template mentions, or else `<think>`.
    pub tags: &'static ReasoningTags,
    /// Whether tagged reasoning has to be rewritten, because the template would strip it or open it a second time.
    pub alters_tagged_reasoning: bool,
    /// Whether the template mentions the tags, which means that its model reasons in them.
    pub uses_tags: bool,
    /// The text that opens a turn's reasoning. If the generation prompt opens it, this is the same text. It is empty
    /// if the template opens the last turn's reasoning itself, as Nemotron Nano 2's does.
    pub opening: String,
    /// Whether the template renders the text beside a tool call in the last turn. If it drops such text from earlier
    /// turns, as gpt-oss's does, it is treating that text as reasoning.
    pub shows_text_beside_last_call: bool,
}

impl ReasoningStyle {
    fn field_of(&self, message: &Value) -> Option<&'static str> {
        self.field.or(self.field_beside_calls.filter(|_| message["tool_calls"].is_array()))
    }

    /// Moves each turn's reasoning to the field that the template reads.
    pub fn rename_fields(&self, messages: &mut [Value]) {
        for message in messages.iter_mut().filter(|message| message["role"] == "assistant") {
            if let Some(field) = self.field_of(message)
                && let Some(reasoning) = take_reasoning(message)
            {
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
        let field = self.field_of(last);
        let ReasoningTags { close, spaces: [_, before_close, after_close], .. } = self.tags;
        if field.is_none()
            && let Some(reasoning) = take_reasoning(last)
        {
            ensure!(
                self.uses_tags,
                "the last turn has reasoning in a field, and the chat template has no place for any; put it in the \
                 message's `content` as the model should write it, or set data.chat_template to one for reasoning"
            );
            content = format!("{}{}{before_close}{close}{after_close}{content}", self.opening, reasoning.trim());
            last["content"] = content.as_str().into();
        }
        let Some(reasoning) = self.tags.reasoning_range(&content).filter(|_| self.alters_tagged_reasoning) else {
            return Ok(());
        };
        let rest = &content[reasoning.end + close.len()..];
        let reasoning = content[reasoning].trim_start();
        match field {
            Some(field) if last[field].is_null() => {
                last[field] = reasoning.trim_end().into();
                last["content"] = rest.trim_start().into();
            }
            _ => {
                let shown = format!("{}{reasoning}{close}{rest}", self.opening);
                last["content"] = self.tags.hide(shown).into();
            }
        }
        Ok(())
    }
}

/// Restores the tags that [`ReasoningStyle::keep_last_reasoning`] hid.
pub(crate) fn restore_tags(text: String) -> String {
    if text.contains(TAG_BREAKER) { text.replace(TAG_BREAKER, "") } else { text }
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
