//! Checks that a chat template shows all of a chat, and finds where it puts each message.
//!
//! The chat is rendered once more, with a numbered marker at both ends of each piece of text.

use std::ops::Range;

use anyhow::{Result, bail};
use serde_json::Value;

use crate::chat::{Chat, TemplateInputs};
use crate::reasoning::{self, FIELDS, with_tags};

/// Begins a marker. It has no letters, so a template that changes their case keeps it.
const MARKER: &str = "_70418_";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Content,
    Reasoning,
    Call,
    Tool,
}

struct Piece {
    kind: Kind,
    /// Of its message, or of the tool.
    index: usize,
    /// The bytes at which its start and its end were first found, in the text without markers.
    found: [Option<usize>; 2],
}

pub(crate) struct Coverage {
    pieces: Vec<Piece>,
    /// The rendered text without markers, unless the template refused the marked chat.
    text: Option<String>,
}

impl Coverage {
    pub fn of(chat: &Chat, messages: &[Value], inputs: TemplateInputs, is_prompt: bool) -> Self {
        let mut coverage = Self { pieces: Vec::new(), text: None };
        let mut messages = messages.to_vec();
        for (index, message) in messages.iter_mut().enumerate() {
            coverage.mark_message(message, index);
        }
        let mut tools = inputs.tools.map(<[Value]>::to_vec);
        for (index, tool) in tools.iter_mut().flatten().enumerate() {
            match tool.pointer_mut("/function/name") {
                // One of another form has no place for a marker, and is taken to go where the others would.
                None if !chat.reads_tools() => {
                    coverage.pieces.push(Piece { kind: Kind::Tool, index, found: [None; 2] })
                }
                name => coverage.mark(name, Kind::Tool, index),
            }
        }
        let marked = chat.render(messages, TemplateInputs { tools: tools.as_deref(), ..inputs }, is_prompt);
        coverage.text = marked.ok().map(|marked| coverage.find_markers(&with_tags(marked)));
        coverage
    }

    fn mark_message(&mut self, message: &mut Value, index: usize) {
        let is_assistant = message["role"] == "assistant";
        for field in FIELDS.into_iter().filter(|_| is_assistant) {
            self.mark(message.get_mut(field), Kind::Reasoning, index);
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
            self.mark(call.pointer_mut("/function/name"), Kind::Call, index);
        }
    }

    fn mark_content(&mut self, content: Option<&mut Value>, is_assistant: bool, index: usize) {
        let Some(Value::String(text)) = content else { return };
        let reasoning = reasoning::in_tags(text).filter(|_| is_assistant);
        let answer = if is_assistant { reasoning::after_tags(text) } else { 0..text.len() };
        // The later one first, so that the other's place holds.
        self.mark_range(text, answer, Kind::Content, index);
        if let Some(reasoning) = reasoning {
            self.mark_range(text, reasoning, Kind::Reasoning, index);
        }
    }

    fn mark(&mut self, value: Option<&mut Value>, kind: Kind, index: usize) {
        if let Some(Value::String(text)) = value {
            self.mark_range(text, 0..text.len(), kind, index);
        }
    }

    /// The markers go within any white space, which templates trim.
    fn mark_range(&mut self, text: &mut String, range: Range<usize>, kind: Kind, index: usize) {
        let piece = &text[range.clone()];
        let start = range.end - piece.trim_start().len();
        let end = range.start + piece.trim_end().len();
        if start < end {
            let number = 2 * self.pieces.len();
            text.insert_str(end, &format!("{MARKER}{}_", number + 1));
            text.insert_str(start, &format!("{MARKER}{number}_"));
            self.pieces.push(Piece { kind, index, found: [None; 2] });
        }
    }

    /// Gives the text without them.
    fn find_markers(&mut self, marked: &str) -> String {
        let mut parts = marked.split(MARKER);
        let mut text = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let numbered = part.split_once('_').and_then(|(number, rest)| Some((number.parse::<usize>().ok()?, rest)));
            match numbered.filter(|(number, _)| number / 2 < self.pieces.len()) {
                Some((number, rest)) => {
                    self.pieces[number / 2].found[number % 2].get_or_insert(text.len());
                    text += rest;
                }
                None => text.extend([MARKER, part]),
            }
        }
        text
    }

    /// Refuses a chat of which the template leaves something out. Says whether it leaves out the reasoning of earlier
    /// turns, which many do by design. In a prompt, every turn is an earlier one.
    pub fn require_whole(&self, chat: &Chat, messages: &[Value], is_prompt: bool) -> Result<bool> {
        let last_turn = messages.iter().rposition(|message| message["role"] == "assistant").filter(|_| !is_prompt);
        let mut drops_reasoning = false;
        for &Piece { kind, index, found } in self.pieces.iter().filter(|_| self.text.is_some()) {
            if !found.contains(&None) {
                continue;
            }
            let number = index + 1;
            let is_remark = || messages[index]["tool_calls"].is_array() && chat.reasoning().drops_remarks;
            let (what, advice) = match kind {
                Kind::Tool => ("its `tools`".into(), "one that has a place for tools"),
                Kind::Call => (format!("the `tool_calls` of message {number}"), "one that writes them all"),
                _ if Some(index) != last_turn && (kind == Kind::Reasoning || is_remark()) => {
                    drops_reasoning = true;
                    continue;
                }
                Kind::Reasoning => (format!("the reasoning of message {number}"), "one that writes it"),
                Kind::Content => {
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

    /// For each of `count` messages, the bytes of `text` from its first piece to its last. None is known if the markers
    /// changed what the template wrote.
    pub fn places(&self, text: &str, count: usize) -> Vec<Option<Range<usize>>> {
        let mut places: Vec<Option<Range<usize>>> = vec![None; count];
        if self.text.as_deref() != Some(text) {
            return places;
        }
        for piece in self.pieces.iter().filter(|piece| piece.kind != Kind::Tool) {
            if let [Some(start), Some(end)] = piece.found {
                let place = places[piece.index].get_or_insert(start..end);
                *place = place.start.min(start)..place.end.max(end);
            }
        }
        places
    }
}
