//! Finds the assistant's turns in a rendered chat.
//!
//! A turn runs from where a prompt would end through all that the template writes after its content. A template's own
//! `{% generation %}` markers win, as they do in transformers.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::chat::{Chat, MARK};
use crate::record::common_start;

pub(crate) struct Rendering<'a> {
    chat: &'a Chat,
    messages: &'a [Value],
    tools: Option<&'a [Value]>,
    pub text: String,
}

impl<'a> Rendering<'a> {
    pub fn new(chat: &'a Chat, messages: &'a [Value], tools: Option<&'a [Value]>) -> Result<Self> {
        Ok(Self { chat, messages, tools, text: chat.render(messages.into(), tools, false)? })
    }

    /// The bytes of the assistant's turns after the first `prompt` messages.
    pub fn turns(&self, prompt: usize) -> Result<Vec<Range<usize>>> {
        let is_reply = |at: &usize| self.messages[*at]["role"] == "assistant";
        let replies: Vec<usize> = (0..self.messages.len()).filter(is_reply).collect();
        let earlier = replies.partition_point(|&at| at < prompt);
        // As in TRL, a lone completion is all that follows its prompt.
        let is_lone = prompt > 0 && prompt + 1 == self.messages.len();
        if !is_lone && let Some(marked) = self.marked()?.filter(|marked| earlier == 0 || marked.len() == replies.len())
        {
            return Ok(marked[earlier..].into());
        }
        let find = |&at: &usize| {
            self.by_prefixes(at).or_else(|| self.by_substitution(at)).with_context(|| {
                format!(
                    "message {} cannot be found in what the chat template makes of the chat; set data.chat_template to \
                     one with {{% generation %}} markers",
                    at + 1
                )
            })
        };
        let turns: Vec<Range<usize>> = replies[earlier..].iter().map(find).collect::<Result<_>>()?;
        for at in (prompt..self.messages.len()).filter(|&at| self.messages[at]["role"] == "tool") {
            ensure!(
                self.before_content(at).is_none_or(|before| turns.iter().all(|turn| !turn.contains(&before.len()))),
                "the chat template puts the tool's reply, message {}, within the assistant's turn; set \
                 data.chat_template to one with {{% generation %}} markers",
                at + 1
            );
        }
        Ok(turns)
    }

    /// The text before a message's content, found by seeing where other content would go.
    fn before_content(&self, at: usize) -> Option<&str> {
        let mut changed = self.messages.to_vec();
        changed[at]["content"] = MARK.into();
        Some(common_start(&self.text, self.render(&changed, false)?.split_once(MARK)?.0))
    }

    fn marked(&self) -> Result<Option<Vec<Range<usize>>>> {
        let marked = self.chat.render_marked(self.messages, self.tools)?;
        let Some(marked) = marked.filter(|marked| marked.replace(MARK, "") == self.text) else { return Ok(None) };
        let ends: Vec<usize> =
            marked.match_indices(MARK).enumerate().map(|(count, (at, _))| at - count * MARK.len()).collect();
        Ok(Some(ends.as_chunks().0.iter().map(|&[start, end]| start..end).collect()))
    }

    fn render(&self, messages: &[Value], is_prompt: bool) -> Option<String> {
        self.chat.render(messages.into(), self.tools, is_prompt).ok()
    }

    /// For a template that writes each turn the same whatever follows it.
    fn by_prefixes(&self, at: usize) -> Option<Range<usize>> {
        let (prompt, through) = (self.render(&self.messages[..at], true)?, self.render(&self.messages[..=at], false)?);
        let is_stable = at > 0 && through.starts_with(&prompt) && self.text.starts_with(&through);
        is_stable.then_some(prompt.len()..through.len())
    }

    /// For one that does not, as when it drops earlier reasoning.
    fn by_substitution(&self, at: usize) -> Option<Range<usize>> {
        let before = self.before_content(at)?;
        // Reasoning may stand between the turn's header and its content.
        let header = self.header(at).and_then(|header| Some(before.rfind(&header)? + header.len()));
        let start = header.unwrap_or(before.len());
        if at + 1 == self.messages.len() {
            return Some(start..self.text.len());
        }
        let closer = self.closer()?;
        Some(start..before.len() + self.text[before.len()..].find(&closer)? + closer.len())
    }

    /// What a prompt ends with, as far as its first line.
    fn header(&self, at: usize) -> Option<String> {
        let (open, closed) = (self.render(&self.messages[..at], true)?, self.render(&self.messages[..at], false)?);
        let header = open.strip_prefix(&closed)?;
        let line = header.split_inclusive('\n').next()?;
        let blank_lines = header[line.len()..].len() - header[line.len()..].trim_start_matches('\n').len();
        Some(header[..line.len() + blank_lines].into())
    }

    /// What follows an assistant's content, whether or not the chat goes on.
    fn closer(&self) -> Option<String> {
        let user = json!({"role": "user", "content": "?"});
        let chat = [user.clone(), json!({"role": "assistant", "content": MARK}), user];
        let (last, followed) = (self.render(&chat[..2], false)?, self.render(&chat, false)?);
        let (last, followed) = (last.split_once(MARK)?.1, followed.split_once(MARK)?.1);
        // Two special tokens may begin alike.
        let shared = common_start(last, followed);
        let whole = shared.trim_end_matches(['<', '|', '｜', '[']);
        // Where the last turn ends otherwise than the rest, theirs is the next special token.
        Some(whole).filter(|whole| !whole.is_empty()).or(followed.split_inclusive('>').next()).map(Into::into)
    }
}
