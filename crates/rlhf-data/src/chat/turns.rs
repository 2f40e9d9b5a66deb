//! Finds the assistant's turns in a rendered chat, from which the loss mask is built.
//!
//! A turn starts where a generation prompt would end, and includes what the template writes after its content, such as
//! the end-of-turn token. If the template has `{% generation %}` blocks, they take precedence, as in transformers.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::coverage::Coverage;
use super::reasoning::{self, restore_tags};
use super::{ChatRenderer, SENTINEL, TemplateInputs};
use crate::message::{LOSS_FLAGS, content_text};
use crate::record::{common_prefix, preview};

pub(crate) struct RenderedChat<'a> {
    chat: &'a ChatRenderer,
    messages: Vec<Value>,
    inputs: TemplateInputs<'a>,
    /// The byte range of each message's own text in `text`, where it is known.
    message_ranges: Vec<Option<Range<usize>>>,
    pub text: String,
    /// Whether the template leaves out the reasoning of earlier turns.
    pub drops_reasoning: bool,
}

/// The properties of a turn that are assumed to decide what a template writes around it.
#[derive(PartialEq, Eq, Hash)]
struct TurnKind<'a> {
    neighbours: [&'a str; 2],
    has_calls: bool,
    has_content: bool,
    has_reasoning: bool,
    follows_last_user_message: bool,
}

impl<'a> RenderedChat<'a> {
    /// Renders a finished chat. Fails if the template drops part of it.
    pub fn new(chat: &'a ChatRenderer, messages: &[Value], inputs: TemplateInputs<'a>) -> Result<Self> {
        let mut messages = messages.to_vec();
        chat.reasoning().keep_last_reasoning(&mut messages)?;
        let text = restore_tags(chat.render(messages.clone(), inputs, false)?);
        let coverage = Coverage::probe(chat, &messages, inputs, false);
        let drops_reasoning = coverage.require_complete(chat, &messages, false)?;
        let message_ranges = coverage.message_ranges(&text, messages.len());
        Ok(Self { chat, messages, inputs, message_ranges, text, drops_reasoning })
    }

    /// Returns the byte ranges of the assistant's turns after the first `prompt` messages, except those that a loss
    /// flag excludes.
    pub fn trained_turns(&self, prompt: usize) -> Result<Vec<Range<usize>>> {
        let replies = Vec::from_iter((0..self.messages.len()).filter(|&at| self.role(at) == "assistant"));
        let earlier = replies.partition_point(|&at| at < prompt);
        let mut trained_replies = Vec::new();
        for &at in &replies[earlier..] {
            if is_trained(&self.messages[at]).with_context(|| format!("message {}", at + 1))? {
                trained_replies.push(at);
            }
        }
        // As in TRL, a single completion is everything after its prompt, whatever the template marks.
        let is_single_completion = prompt > 0 && prompt + 1 == self.messages.len();
        let blocks = if is_single_completion { None } else { self.generation_blocks()? };
        match blocks {
            Some(marked) if trained_replies.len() == replies.len() => Ok(marked),
            Some(marked) if marked.len() == replies.len() => {
                let turns = replies.iter().zip(marked).filter(|(at, _)| trained_replies.binary_search(at).is_ok());
                Ok(turns.map(|(_, turn)| turn).collect())
            }
            _ => self.find_turns(&trained_replies, prompt),
        }
    }

    fn role(&self, at: usize) -> &str {
        self.messages[at]["role"].as_str().unwrap_or_default()
    }

    /// Locates turns without `{% generation %}` blocks. Locating one turn means rendering the chat up to it, which
    /// would be quadratic in the chat's length. So that is done once for each [`TurnKind`], and other turns of that
    /// kind are recognized by the same text around them.
    fn find_turns(&self, trained_replies: &[usize], prompt: usize) -> Result<Vec<Range<usize>>> {
        let last_user_message = self.messages.iter().rposition(|message| message["role"] == "user");
        // For each kind of turn, the text before and after it in the gap between its neighbours.
        let mut known: HashMap<TurnKind, [&str; 2]> = HashMap::new();
        let mut turns = Vec::new();
        for &at in trained_replies {
            let gap = self.gap_between_neighbours(at);
            let kind = gap.as_ref().map(|_| self.kind(at, last_user_message));
            if let Some(gap) = &gap
                && let Some([before, after]) = kind.as_ref().and_then(|kind| known.get(kind))
                && self.text[gap.clone()].strip_prefix(before).is_some_and(|rest| rest.ends_with(after))
            {
                turns.push(gap.start + before.len()..gap.end - after.len());
                continue;
            }
            let turn = self.find_by_prefixes(at).or_else(|| self.find_by_substitution(at)).with_context(|| {
                format!(
                    "message {} cannot be found in the text that the chat template renders; set data.chat_template to \
                     one with {{% generation %}} markers",
                    at + 1
                )
            })?;
            if let Some(gap) = gap
                && let Some(kind) = kind
                && gap.start <= turn.start
                && turn.end <= gap.end
            {
                known.insert(kind, [&self.text[gap.start..turn.start], &self.text[turn.end..gap.end]]);
            }
            match self.split_around_results(at, &turn) {
                Some(parts) => turns.extend(parts),
                None => turns.push(turn),
            }
        }
        self.require_results_outside(&turns, prompt)?;
        Ok(turns)
    }

    /// Returns a turn's calls and its content as two ranges, if the template writes the results between them, as
    /// Gemma 4's does.
    fn split_around_results(&self, at: usize, turn: &Range<usize>) -> Option<[Range<usize>; 2]> {
        let first_result = self.message_ranges.get(at + 1)?.as_ref().filter(|_| self.role(at + 1) == "tool")?;
        let content_end = self.message_ranges[at].as_ref()?.end;
        if content_end <= first_result.start {
            return None;
        }
        let mut messages = self.messages[..=at].to_vec();
        messages[at]["content"] = "".into();
        let rest = self.rest_of_call(messages)?;
        let calls_end = turn.start + self.text.get(turn.start..first_result.start)?.rfind(&rest)? + rest.len();
        // The assistant's next message continues the same turn.
        let next_role = (at + 1..self.messages.len()).map(|at| self.role(at)).find(|&role| role != "tool");
        let end = if next_role == Some("assistant") { content_end } else { turn.end };
        Some([turn.start..calls_end, self.content_start(at)?..end])
    }

    /// Fails if a tool's result lies within a trained turn.
    fn require_results_outside(&self, turns: &[Range<usize>], prompt: usize) -> Result<()> {
        let is_trained = |byte: usize| {
            turns.get(turns.partition_point(|turn| turn.end <= byte)).is_some_and(|turn| turn.contains(&byte))
        };
        for at in (prompt..self.messages.len()).filter(|&at| self.role(at) == "tool") {
            let start = self.message_ranges[at].as_ref().map(|range| range.start).or_else(|| self.content_start(at));
            ensure!(
                !start.is_some_and(is_trained),
                "the chat template puts the tool's reply, message {}, within the assistant's turn; set \
                 data.chat_template to one with {{% generation %}} markers",
                at + 1
            );
        }
        Ok(())
    }

    /// Returns the range from the end of the previous message's text to the start of the next one's. Returns `None` if
    /// either is unknown or is also the assistant's.
    fn gap_between_neighbours(&self, at: usize) -> Option<Range<usize>> {
        let previous = self.message_ranges.get(at.checked_sub(1)?)?.as_ref()?;
        let next = self.message_ranges.get(at + 1)?.as_ref()?;
        let gap = previous.end..next.start;
        let is_alone = self.role(at - 1) != "assistant" && self.role(at + 1) != "assistant";
        (is_alone && !gap.is_empty()).then_some(gap)
    }

    fn kind(&self, at: usize, last_user_message: Option<usize>) -> TurnKind<'_> {
        let message = &self.messages[at];
        let content = content_text(&message["content"]);
        TurnKind {
            neighbours: [self.role(at - 1), self.role(at + 1)],
            has_calls: message["tool_calls"].is_array(),
            has_content: !content.is_empty(),
            has_reasoning: self.chat.reasoning().tags.reasoning_range(&content).is_some()
                || reasoning::REASONING_FIELDS.iter().any(|field| message[field].is_string()),
            follows_last_user_message: last_user_message.is_none_or(|question| question < at),
        }
    }

    /// Finds where a message's content starts, by rendering the chat with the sentinel in its place.
    fn content_start(&self, at: usize) -> Option<usize> {
        let mut probe = self.messages.clone();
        probe[at]["content"] = SENTINEL.into();
        let rendered = self.render(&probe, false)?;
        let (before_content, _) = rendered.split_once(SENTINEL)?;
        Some(common_prefix(&self.text, before_content).len())
    }

    /// Returns the byte ranges of the template's `{% generation %}` blocks, if it has any.
    fn generation_blocks(&self) -> Result<Option<Vec<Range<usize>>>> {
        let marked = self.chat.render_with_generation_marks(&self.messages, self.inputs)?.map(restore_tags);
        let Some(marked) = marked.filter(|marked| marked.replace(SENTINEL, "") == self.text) else { return Ok(None) };
        let ends: Vec<usize> =
            marked.match_indices(SENTINEL).enumerate().map(|(count, (at, _))| at - count * SENTINEL.len()).collect();
        Ok(Some(ends.as_chunks().0.iter().map(|&[start, end]| start..end).collect()))
    }

    fn render(&self, messages: &[Value], is_prompt: bool) -> Option<String> {
        self.chat.render(messages.into(), self.inputs, is_prompt).ok().map(restore_tags)
    }

    /// Locates a turn by rendering the chat before and after it. This works if the template writes a turn the same way
    /// whatever follows it.
    fn find_by_prefixes(&self, at: usize) -> Option<Range<usize>> {
        let prompt = self.render(&self.messages[..at], true)?;
        let through = self.render(&self.messages[..=at], false)?;
        let is_stable = at > 0 && through.starts_with(&prompt) && self.text.starts_with(&through);
        is_stable.then_some(prompt.len()..through.len())
    }

    /// Locates a turn when the template rewrites earlier turns, for example by dropping their reasoning.
    fn find_by_substitution(&self, at: usize) -> Option<Range<usize>> {
        let own_text = self.message_ranges[at].as_ref();
        let text_start = match (self.content_start(at), own_text) {
            (Some(content_start), Some(range)) => content_start.min(range.start),
            (Some(content_start), None) => content_start,
            (None, range) => range?.start,
        };
        let start =
            self.header_end(at, text_start).or_else(|| self.headerless_start(at, text_start)).unwrap_or(text_start);
        if at + 1 == self.messages.len() {
            return Some(start..self.text.len());
        }
        let text_end = own_text.map_or(text_start, |range| range.end);
        if let Some(rest) = self.rest_of_call(self.messages[..=at].to_vec())
            && self.text[text_end..].starts_with(&rest)
        {
            return Some(start..text_end + rest.len());
        }
        let terminator = self.turn_terminator()?;
        let terminator_start = text_end + self.text[text_end..].find(&terminator)?;
        Some(start..terminator_start + terminator.len())
    }

    /// Finds the end of a turn's header by searching backwards from its text, because the template may write reasoning
    /// between the two.
    fn header_end(&self, at: usize, text_start: usize) -> Option<usize> {
        let previous = if at > 0 { self.message_ranges[at - 1].as_ref() } else { None };
        let search_from = previous.map_or(0, |range| range.end.min(text_start));
        let header = self.turn_header(at)?;
        let header_start = search_from + self.text[search_from..text_start].rfind(&header)?;
        Some(header_start + header.len())
    }

    /// Finds the start of a turn without a header, as after a tool's result in Gemma 4. It is where plain content would
    /// start, which is before the markers of any reasoning or calls.
    fn headerless_start(&self, at: usize, text_start: usize) -> Option<usize> {
        let mut probe = self.messages.clone();
        probe[at] = json!({"role": "assistant", "content": SENTINEL});
        let rendered = self.render(&probe, false)?;
        let (before_content, _) = rendered.split_once(SENTINEL)?;
        self.text[..text_start].starts_with(before_content).then_some(before_content.len())
    }

    /// Returns what follows the name of the last message's last tool call. Some templates end a turn with calls
    /// differently from other turns.
    fn rest_of_call(&self, mut messages: Vec<Value>) -> Option<String> {
        let last_call = messages.last_mut()?.get_mut("tool_calls")?.as_array_mut()?.last_mut()?;
        last_call["function"]["name"] = SENTINEL.into();
        Some(self.render(&messages, false)?.split_once(SENTINEL)?.1.into())
    }

    /// Returns the first line of the generation prompt, with any blank lines after it.
    fn turn_header(&self, at: usize) -> Option<String> {
        let open = self.render(&self.messages[..at], true)?;
        let closed = self.render(&self.messages[..at], false)?;
        let header = open.strip_prefix(&closed)?;
        let line = header.split_inclusive('\n').next()?;
        let blank_lines = header[line.len()..].len() - header[line.len()..].trim_start_matches('\n').len();
        Some(header[..line.len() + blank_lines].into())
    }

    /// Returns the text that follows an assistant's content both at the end of a chat and in its middle.
    fn turn_terminator(&self) -> Option<String> {
        let user = json!({"role": "user", "content": "?"});
        let chat = [user.clone(), json!({"role": "assistant", "content": SENTINEL}), user];
        let last = self.render(&chat[..2], false)?;
        let followed = self.render(&chat, false)?;
        let followed = followed.split_once(SENTINEL)?.1;
        // Two different special tokens may share their opening characters, which are trimmed here.
        let shared = common_prefix(last.split_once(SENTINEL)?.1, followed);
        let terminator = shared.trim_end_matches(['<', '|', '｜', '[']);
        if !terminator.is_empty() {
            return Some(terminator.into());
        }
        // The last turn ends differently from the others, which end at their next special token.
        followed.split_inclusive('>').next().map(Into::into)
    }
}

/// Returns false if one of the message's [`LOSS_FLAGS`] excludes it from the loss.
fn is_trained(message: &Value) -> Result<bool> {
    for name in LOSS_FLAGS {
        let flag = &message[name];
        match flag.as_f64().or(flag.as_bool().map(f64::from)) {
            Some(0.0) => return Ok(false),
            Some(1.0) => {}
            _ if flag.is_null() => {}
            _ => bail!("its `{name}` is {}; a turn is trained on or not, so give 1 or 0", preview(flag)),
        }
    }
    Ok(true)
}
