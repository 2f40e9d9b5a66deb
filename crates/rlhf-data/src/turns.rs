//! Finds the assistant's turns in a rendered chat.
//!
//! A turn runs from where a prompt would end through all that the template writes after its content. A template's own
//! `{% generation %}` markers win, as they do in transformers.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::chat::{Chat, MARK, TemplateInputs};
use crate::coverage::Coverage;
use crate::message::{LOSS_FLAGS, flattened};
use crate::reasoning::{self, with_tags};
use crate::record::{brief, common_start};

pub(crate) struct Rendering<'a> {
    chat: &'a Chat,
    messages: Vec<Value>,
    inputs: TemplateInputs<'a>,
    /// Of each message's own text, where that is known.
    places: Vec<Option<Range<usize>>>,
    pub text: String,
    /// Whether the template leaves out the reasoning of earlier turns.
    pub drops_reasoning: bool,
}

/// All that a template is taken to go by in what it writes around a turn.
#[derive(PartialEq, Eq, Hash)]
struct TurnKind<'a> {
    neighbours: [&'a str; 2],
    has_calls: bool,
    has_content: bool,
    has_reasoning: bool,
    follows_last_question: bool,
}

impl<'a> Rendering<'a> {
    /// Refuses a chat of which the template leaves something out.
    pub fn new(chat: &'a Chat, messages: &[Value], inputs: TemplateInputs<'a>) -> Result<Self> {
        let mut messages = messages.to_vec();
        chat.reasoning().keep_last(&mut messages)?;
        let text = with_tags(chat.render(messages.clone(), inputs, false)?);
        let coverage = Coverage::of(chat, &messages, inputs, false);
        let drops_reasoning = coverage.require_whole(chat, &messages, false)?;
        let places = coverage.places(&text, messages.len());
        Ok(Self { chat, messages, inputs, places, text, drops_reasoning })
    }

    /// The bytes of the assistant's turns after the first `prompt` messages, but for those that are marked as not to be
    /// trained on.
    pub fn trained_turns(&self, prompt: usize) -> Result<Vec<Range<usize>>> {
        let replies = Vec::from_iter((0..self.messages.len()).filter(|&at| self.role(at) == "assistant"));
        let earlier = replies.partition_point(|&at| at < prompt);
        let mut wanted = Vec::new();
        for &at in &replies[earlier..] {
            if is_trained(&self.messages[at]).with_context(|| format!("message {}", at + 1))? {
                wanted.push(at);
            }
        }
        // As in TRL, a lone completion is all that follows its prompt.
        let is_lone = prompt > 0 && prompt + 1 == self.messages.len();
        match if is_lone { None } else { self.marked()? } {
            Some(marked) if wanted.len() == replies.len() => Ok(marked),
            Some(marked) if marked.len() == replies.len() => {
                let turns = replies.iter().zip(marked).filter(|(at, _)| wanted.binary_search(at).is_ok());
                Ok(turns.map(|(_, turn)| turn).collect())
            }
            _ => self.find_turns(&wanted, prompt),
        }
    }

    fn role(&self, at: usize) -> &str {
        self.messages[at]["role"].as_str().unwrap_or_default()
    }

    /// Finding a turn takes renderings of the chat up to it. So that the time is linear in a chat's length, that is
    /// done once for each kind of turn, and the others are found by having the same text between them and their
    /// neighbours.
    fn find_turns(&self, wanted: &[usize], prompt: usize) -> Result<Vec<Range<usize>>> {
        let last_question = self.messages.iter().rposition(|message| message["role"] == "user");
        let mut known: HashMap<TurnKind, [&str; 2]> = HashMap::new();
        let mut turns = Vec::new();
        for &at in wanted {
            let gap = self.between_neighbours(at);
            let kind = gap.as_ref().map(|_| self.kind(at, last_question));
            if let Some((gap, [before, after])) = gap.clone().zip(kind.as_ref().and_then(|kind| known.get(kind)))
                && self.text[gap.clone()].strip_prefix(before).is_some_and(|rest| rest.ends_with(after))
            {
                turns.push(gap.start + before.len()..gap.end - after.len());
                continue;
            }
            let turn = self.by_prefixes(at).or_else(|| self.by_substitution(at)).with_context(|| {
                format!(
                    "message {} cannot be found in what the chat template makes of the chat; set data.chat_template to \
                     one with {{% generation %}} markers",
                    at + 1
                )
            })?;
            if let Some((gap, kind)) = gap.zip(kind).filter(|(gap, _)| gap.start <= turn.start && turn.end <= gap.end) {
                known.insert(kind, [&self.text[gap.start..turn.start], &self.text[turn.end..gap.end]]);
            }
            turns.push(turn);
        }
        self.require_results_outside(&turns, prompt)?;
        Ok(turns)
    }

    fn require_results_outside(&self, turns: &[Range<usize>], prompt: usize) -> Result<()> {
        let is_trained = |byte: usize| {
            turns.get(turns.partition_point(|turn| turn.end <= byte)).is_some_and(|turn| turn.contains(&byte))
        };
        for at in (prompt..self.messages.len()).filter(|&at| self.role(at) == "tool") {
            let start = self.places[at].as_ref().map(|place| place.start).or_else(|| self.content_start(at));
            ensure!(
                !start.is_some_and(is_trained),
                "the chat template puts the tool's reply, message {}, within the assistant's turn; set \
                 data.chat_template to one with {{% generation %}} markers",
                at + 1
            );
        }
        Ok(())
    }

    /// From the end of the text of the message before, to the start of that of the next.
    fn between_neighbours(&self, at: usize) -> Option<Range<usize>> {
        let gap = self.places.get(at.checked_sub(1)?)?.as_ref()?.end..self.places.get(at + 1)?.as_ref()?.start;
        let is_alone = self.role(at - 1) != "assistant" && self.role(at + 1) != "assistant";
        (is_alone && !gap.is_empty()).then_some(gap)
    }

    fn kind(&self, at: usize, last_question: Option<usize>) -> TurnKind<'_> {
        let message = &self.messages[at];
        let content = flattened(&message["content"]);
        TurnKind {
            neighbours: [self.role(at - 1), self.role(at + 1)],
            has_calls: message["tool_calls"].is_array(),
            has_content: !content.is_empty(),
            has_reasoning: reasoning::in_tags(&content).is_some()
                || reasoning::FIELDS.iter().any(|field| message[field].is_string()),
            follows_last_question: last_question.is_none_or(|question| question < at),
        }
    }

    /// Where a message's content starts, found by seeing where other content would go.
    fn content_start(&self, at: usize) -> Option<usize> {
        let mut changed = self.messages.clone();
        changed[at]["content"] = MARK.into();
        Some(common_start(&self.text, self.render(&changed, false)?.split_once(MARK)?.0).len())
    }

    fn marked(&self) -> Result<Option<Vec<Range<usize>>>> {
        let marked = self.chat.render_marked(&self.messages, self.inputs)?.map(with_tags);
        let Some(marked) = marked.filter(|marked| marked.replace(MARK, "") == self.text) else { return Ok(None) };
        let ends: Vec<usize> =
            marked.match_indices(MARK).enumerate().map(|(count, (at, _))| at - count * MARK.len()).collect();
        Ok(Some(ends.as_chunks().0.iter().map(|&[start, end]| start..end).collect()))
    }

    fn render(&self, messages: &[Value], is_prompt: bool) -> Option<String> {
        self.chat.render(messages.into(), self.inputs, is_prompt).ok().map(with_tags)
    }

    /// For a template that writes each turn the same whatever follows it.
    fn by_prefixes(&self, at: usize) -> Option<Range<usize>> {
        let prompt = self.render(&self.messages[..at], true)?;
        let through = self.render(&self.messages[..=at], false)?;
        let is_stable = at > 0 && through.starts_with(&prompt) && self.text.starts_with(&through);
        is_stable.then_some(prompt.len()..through.len())
    }

    /// For one that does not, as when it drops earlier reasoning.
    fn by_substitution(&self, at: usize) -> Option<Range<usize>> {
        let place = self.places[at].clone();
        let first = self.content_start(at).into_iter().chain(place.as_ref().map(|place| place.start)).min()?;
        // Reasoning may stand between the turn's header and its content.
        let earliest =
            at.checked_sub(1).and_then(|at| self.places[at].as_ref()).map_or(0, |place| place.end.min(first));
        let header = self
            .header(at)
            .and_then(|header| Some(earliest + self.text[earliest..first].rfind(&header)? + header.len()));
        let start = header.unwrap_or(first);
        if at + 1 == self.messages.len() {
            return Some(start..self.text.len());
        }
        let last = place.map_or(first, |place| place.end);
        if let Some(rest) = self.rest_of_call(at).filter(|rest| self.text[last..].starts_with(rest)) {
            return Some(start..last + rest.len());
        }
        let closer = self.closer()?;
        Some(start..last + self.text[last..].find(&closer)? + closer.len())
    }

    /// What follows the name in a turn's last call, if the chat ends there. Some templates close calls in their own
    /// way.
    fn rest_of_call(&self, at: usize) -> Option<String> {
        let mut messages = self.messages[..=at].to_vec();
        messages[at].get_mut("tool_calls")?.as_array_mut()?.last_mut()?["function"]["name"] = MARK.into();
        Some(self.render(&messages, false)?.split_once(MARK)?.1.into())
    }

    /// What a prompt ends with, as far as its first line.
    fn header(&self, at: usize) -> Option<String> {
        let open = self.render(&self.messages[..at], true)?;
        let closed = self.render(&self.messages[..at], false)?;
        let header = open.strip_prefix(&closed)?;
        let line = header.split_inclusive('\n').next()?;
        let blank_lines = header[line.len()..].len() - header[line.len()..].trim_start_matches('\n').len();
        Some(header[..line.len() + blank_lines].into())
    }

    /// What follows an assistant's content, whether or not the chat goes on.
    fn closer(&self) -> Option<String> {
        let user = json!({"role": "user", "content": "?"});
        let chat = [user.clone(), json!({"role": "assistant", "content": MARK}), user];
        let last = self.render(&chat[..2], false)?;
        let followed = self.render(&chat, false)?;
        let followed = followed.split_once(MARK)?.1;
        // Two special tokens may begin alike.
        let shared = common_start(last.split_once(MARK)?.1, followed);
        let whole = shared.trim_end_matches(['<', '|', '｜', '[']);
        // Where the last turn ends otherwise than the rest, theirs is the next special token.
        Some(whole).filter(|whole| !whole.is_empty()).or(followed.split_inclusive('>').next()).map(Into::into)
    }
}

fn is_trained(message: &Value) -> Result<bool> {
    for name in LOSS_FLAGS {
        let flag = &message[name];
        match flag.as_f64().or(flag.as_bool().map(f64::from)) {
            Some(0.0) => return Ok(false),
            Some(1.0) => {}
            _ if flag.is_null() => {}
            _ => bail!("its `{name}` is {}; a turn is trained on or not, so give 1 or 0", brief(flag)),
        }
    }
    Ok(true)
}
