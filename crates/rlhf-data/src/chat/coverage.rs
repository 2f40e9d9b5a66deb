//! Checks that a chat template renders every part of a chat, and finds where it puts each message.
//!
//! To do so, the chat is rendered a second time with a numbered marker at both ends of each piece of text.

use std::ops::Range;

use anyhow::{Result, bail};
use serde_json::Value;

use super::reasoning::{REASONING_FIELDS, ReasoningTags, restore_tags};
use super::{ChatRenderer, TemplateInputs};

/// The start of every marker. It has no letters, so it survives a template that changes case.
const MARKER_PREFIX: &str = "_70418_";

#[derive(Clone, Copy, PartialEq)]
enum PieceKind {
    Content,
    Reasoning,
    Call,
    Tool,
}

/// A stretch of text that was marked.
struct Piece {
    kind: PieceKind,
    /// The index of the piece's message or tool.
    index: usize,
    /// The byte offsets in the unmarked text at which the start and end markers first appeared.
    found: [Option<usize>; 2],
}

pub(crate) struct Coverage {
    tags: &'static ReasoningTags,
    pieces: Vec<Piece>,
    /// The rendered text with the markers removed, or `None` if the template failed on the marked chat.
    text: Option<String>,
}

impl Coverage {
    pub fn probe(chat: &ChatRenderer, messages: &[Value], inputs: TemplateInputs, is_prompt: bool) -> Self {
        let mut coverage = Self { tags: chat.reasoning().tags, pieces: Vec::new(), text: None };
        let mut messages = messages.to_vec();
        for (index, message) in messages.iter_mut().enumerate() {
            coverage.mark_message(message, index);
        }
        let mut tools = inputs.tools.map(<[Value]>::to_vec);
        for (index, tool) in tools.iter_mut().flatten().enumerate() {
            match tool.pointer_mut("/function/name") {
                // A tool in another format has no name to mark. It is assumed to be rendered if standard tools are.
                None if !chat.reads_tools() => {
                    coverage.pieces.push(Piece { kind: PieceKind::Tool, index, found: [None; 2] })
                }
                name => coverage.mark(name, PieceKind::Tool, index),
            }
        }
        let marked = chat.render(messages, TemplateInputs { tools: tools.as_deref(), ..inputs }, is_prompt);
        coverage.text = marked.ok().map(|marked| coverage.find_markers(&restore_tags(marked)));
        coverage
    }

    fn mark_message(&mut self, message: &mut Value, index: usize) {
        let is_assistant = message["role"] == "assistant";
        if is_assistant {
            for field in REASONING_FIELDS {
                self.mark(message.get_mut(field), PieceKind::Reasoning, index);
            }
        }
        match message.get_mut("content") {
            Some(Value::Array(parts)) => {
                for part in parts {
                    self.mark_content(part.get_mut("text"), is_assistant, index);
                }
            }
            content => self.mark_content(content, is_assistant, index),
        }
        for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            self.mark(call.pointer_mut("/function/name"), PieceKind::Call, index);
        }
    }

    fn mark_content(&mut self, content: Option<&mut Value>, is_assistant: bool, index: usize) {
        let Some(Value::String(text)) = content else { return };
        let reasoning = self.tags.reasoning_range(text).filter(|_| is_assistant);
        let answer = if is_assistant { self.tags.answer_range(text) } else { 0..text.len() };
        // The answer is marked first, so that the reasoning's offsets stay valid.
        self.mark_range(text, answer, PieceKind::Content, index);
        if let Some(reasoning) = reasoning {
            self.mark_range(text, reasoning, PieceKind::Reasoning, index);
        }
    }

    fn mark(&mut self, value: Option<&mut Value>, kind: PieceKind, index: usize) {
        if let Some(Value::String(text)) = value {
            self.mark_range(text, 0..text.len(), kind, index);
        }
    }

    /// Surrounds a range with markers. They go inside any surrounding white space, so that templates can still trim it.
    fn mark_range(&mut self, text: &mut String, range: Range<usize>, kind: PieceKind, index: usize) {
        let piece = &text[range.clone()];
        let start = range.end - piece.trim_start().len();
        let end = range.start + piece.trim_end().len();
        if start < end {
            let number = 2 * self.pieces.len();
            text.insert_str(end, &format!("{MARKER_PREFIX}{}_", number + 1));
            text.insert_str(start, &format!("{MARKER_PREFIX}{number}_"));
            self.pieces.push(Piece { kind, index, found: [None; 2] });
        }
    }

    /// Records each marker's position, and returns the text with the markers removed.
    fn find_markers(&mut self, marked: &str) -> String {
        let mut parts = marked.split(MARKER_PREFIX);
        let mut text = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let numbered = part.split_once('_').and_then(|(number, rest)| Some((number.parse::<usize>().ok()?, rest)));
            match numbered.filter(|(number, _)| number / 2 < self.pieces.len()) {
                Some((number, rest)) => {
                    self.pieces[number / 2].found[number % 2].get_or_insert(text.len());
                    text += rest;
                }
                None => text.extend([MARKER_PREFIX, part]),
            }
        }
        text
    }

    /// Fails if the template drops part of the chat. Many templates drop the reasoning of earlier turns by design, so
    /// that is allowed, and the result says whether it happened. In a prompt, every turn counts as an earlier one.
    pub fn require_complete(&self, chat: &ChatRenderer, messages: &[Value], is_prompt: bool) -> Result<bool> {
        if self.text.is_none() {
            return Ok(false);
        }
        let last_turn = messages.iter().rposition(|message| message["role"] == "assistant").filter(|_| !is_prompt);
        let mut drops_reasoning = false;
        for &Piece { kind, index, found } in &self.pieces {
            if !found.contains(&None) {
                continue;
            }
            let number = index + 1;
            let is_text_beside_call =
                || messages[index]["tool_calls"].is_array() && chat.reasoning().shows_text_beside_last_call;
            let (what, advice) = match kind {
                PieceKind::Tool => ("its `tools`".into(), "one that has a place for tools"),
                PieceKind::Call => (format!("the `tool_calls` of message {number}"), "one that writes them all"),
                _ if Some(index) != last_turn && (kind == PieceKind::Reasoning || is_text_beside_call()) => {
                    drops_reasoning = true;
                    continue;
                }
                PieceKind::Reasoning => (format!("the reasoning of message {number}"), "one that writes it"),
                PieceKind::Content => {
                    let role = messages[index]["role"].as_str().unwrap_or_default().escape_debug();
                    (format!("the `content` of message {number}, whose role is `{role}`"), "one that writes it")
                }
            };
            bail!(
                "the chat template leaves out {what}, so the model would not see all of the row; set \
                 data.chat_template to {advice}, or change the row"
            );
        }
        Ok(drops_reasoning)
    }

    /// Returns the byte range of each of `count` messages in `text`, from its first piece to its last. All are `None`
    /// if the markers changed the template's output.
    pub fn message_ranges(&self, text: &str, count: usize) -> Vec<Option<Range<usize>>> {
        let mut message_ranges: Vec<Option<Range<usize>>> = vec![None; count];
        if self.text.as_deref() != Some(text) {
            return message_ranges;
        }
        for piece in self.pieces.iter().filter(|piece| piece.kind != PieceKind::Tool) {
            if let [Some(start), Some(end)] = piece.found {
                let range = message_ranges[piece.index].get_or_insert(start..end);
                *range = range.start.min(start)..range.end.max(end);
            }
        }
        message_ranges
    }
}
