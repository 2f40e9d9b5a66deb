//! Renders and encodes a row's prompt, and its transcripts with their loss masks.

use std::ops::Range;

use anyhow::{Context, Error, Result, ensure};
use serde_json::{Value, json};

use super::Tokenizer;
use super::windows::without_middle;
use crate::chat::TemplateInputs;
use crate::chat::coverage::Coverage;
use crate::chat::reasoning::restore_tags;
use crate::chat::turns::RenderedChat;
use crate::message::Message;
use crate::record::common_prefix;
use crate::row::{Row, Transcript};

/// A row's prompt as token ids.
pub struct EncodedPrompt {
    pub ids: Vec<u32>,
    /// Whether the prompt was so far over the limit that its middle was dropped. Enough of each end remains to truncate
    /// it to the limit from either side.
    pub is_shortened: bool,
    /// Whether the prompt comes from a verl rollout dump and its special tokens could not be restored.
    pub lacks_special_tokens: bool,
}

/// A transcript as token ids.
pub struct EncodedTranscript {
    pub ids: Vec<u32>,
    /// `[tokens]`: whether each token is trained on. The first never is, because nothing predicts it.
    pub mask: Vec<bool>,
    /// Whether the template dropped the reasoning of earlier turns.
    pub drops_reasoning: bool,
}

/// A transcript as text.
struct RenderedTranscript {
    text: String,
    /// The byte ranges of `text` that are trained on, in order.
    trained: Vec<Range<usize>>,
    /// Whether no template was applied, so that the start and end tokens are still missing.
    is_raw: bool,
    drops_reasoning: bool,
}

impl Tokenizer {
    /// Renders messages with the chat template. A model without a template gets their contents, one per line.
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let messages = messages.iter().map(Message::for_template).collect();
        self.chat.render(messages, TemplateInputs::default(), add_generation_prompt)
    }

    /// Renders a finished chat as transformers does. With `keeps_reasoning`, the last turn keeps its reasoning and gets
    /// its end token, as it does in a demonstration or a preference pair.
    pub fn render_chat(&self, messages: &[Value], inputs: TemplateInputs, keeps_reasoning: bool) -> Result<String> {
        let mut messages = messages.to_vec();
        let mut end = None;
        if keeps_reasoning {
            self.chat.reasoning().keep_last_reasoning(&mut messages)?;
            end = self.missing_end_token(&messages, inputs);
        }
        Ok(restore_tags(self.chat.render(messages, inputs, false)?) + end.as_deref().unwrap_or_default())
    }

    /// Whether the template writes no token to end a turn. GLM's models stop at the next role's token instead.
    fn leaves_turns_open(&self) -> bool {
        self.has_template() && self.turn_end.is_none()
    }

    /// Returns the end token that would follow a chat's last turn, if the template [leaves it
    /// out](Self::leaves_turns_open).
    fn missing_end_token(&self, messages: &[Value], inputs: TemplateInputs) -> Option<String> {
        let reply = messages.last().filter(|last| self.leaves_turns_open() && last["role"] == "assistant")?;
        let next = json!({"role": if reply["tool_calls"].is_array() { "tool" } else { "user" }, "content": "?"});
        let following = self.tokens_between_turns(reply, false, &[next], inputs, usize::MAX).ok()?;
        self.special_token(*following.first().filter(|id| self.end_tokens.contains(id))?)
    }

    /// Extends each turn over the end token that follows it, without which the model would not learn to stop.
    fn include_end_tokens(&self, text: &str, turns: &mut [Range<usize>]) {
        let ends = Vec::from_iter(self.end_tokens.iter().filter_map(|&id| self.special_token(id)));
        for turn in turns {
            if !ends.iter().any(|end| text[turn.clone()].trim_end().ends_with(end)) {
                turn.end += ends.iter().find(|end| text[turn.end..].starts_with(*end)).map_or(0, String::len);
            }
        }
    }

    /// Renders a row's prompt with its tools, followed by the generation prompt.
    pub fn render_prompt(&self, row: &Row) -> Result<String> {
        self.chat.render(self.prompt_messages(row), row.template_inputs(), true)
    }

    fn prompt_messages(&self, row: &Row) -> Vec<Value> {
        let mut messages = row.messages();
        if row.chat.is_some() {
            self.chat.reasoning().rename_fields(&mut messages);
        }
        messages
    }

    /// Fails if the template drops part of a row's prompt or of its tools. Dropping the reasoning of earlier turns is
    /// allowed, and the result says whether that happened.
    pub fn require_whole_prompt(&self, row: &Row, inputs: TemplateInputs) -> Result<bool> {
        let messages = self.prompt_messages(row);
        Coverage::probe(&self.chat, &messages, inputs, true).require_complete(&self.chat, &messages, true)
    }

    /// Encodes a row's prompt. The caller will keep at most `limit` tokens, so a far longer prompt is not tokenized in
    /// full.
    pub fn encode_prompt(&self, row: &Row, limit: usize) -> Result<EncodedPrompt> {
        if let Some(ids) = &row.prompt_ids {
            return Ok(EncodedPrompt { ids: ids.clone(), is_shortened: false, lacks_special_tokens: false });
        }
        let rendered = self.render_prompt(row).and_then(|text| self.encode_prompt_text(&text, limit));
        let Some(dumped_text) = &row.templated_prompt else { return rendered };
        // The messages of a dumped prompt are a guess, which is right if they render to exactly the dumped text.
        if let Ok(prompt) = rendered
            && self.decode(&prompt.ids)? == *dumped_text
        {
            return Ok(prompt);
        }
        Ok(EncodedPrompt { lacks_special_tokens: true, ..self.encode_prompt_text(dumped_text, limit)? })
    }

    fn encode_prompt_text(&self, text: &str, limit: usize) -> Result<EncodedPrompt> {
        let shortened = without_middle(self, text, limit)?;
        // A template writes the start token itself. Without a template, the tokenizer adds it.
        let ids = self.encode_with(shortened.as_deref().unwrap_or(text), !self.has_template())?;
        Ok(EncodedPrompt { ids, is_shortened: shortened.is_some(), lacks_special_tokens: false })
    }

    /// Encodes a transcript as one text. A token is trained on if it overlaps a trained span. A text that is far longer
    /// than `limit` tokens loses its middle, but keeps more than `limit` tokens at each end.
    pub fn encode_transcript(
        &self,
        transcript: &Transcript,
        inputs: TemplateInputs,
        limit: usize,
    ) -> Result<EncodedTranscript> {
        let RenderedTranscript { text, trained, is_raw, drops_reasoning } =
            self.render_transcript(transcript, inputs)?;
        let shortened = without_middle(self, &text, limit)?;
        let kept = shortened.as_deref().unwrap_or(&text);
        let head_bytes = common_prefix(&text, kept).len();
        let removed_bytes = text.len() - kept.len();
        let offset_in_kept = |offset: usize| offset.min(head_bytes.max(offset.saturating_sub(removed_bytes)));

        let encoding = self.inner.encode(kept, is_raw).map_err(Error::msg)?;
        let mut ids = encoding.get_ids().to_vec();
        let mut mask = Vec::new();
        let mut covered = 0;
        for &(start, end) in encoding.get_offsets() {
            // Some tokenizers leave a token's leading spaces out of its offsets.
            let start = start.min(covered);
            let next_span = trained.get(trained.partition_point(|span| offset_in_kept(span.end) <= start));
            let overlaps_span = next_span.is_some_and(|span| offset_in_kept(span.start) < end);
            mask.push(overlaps_span && !mask.is_empty());
            covered = covered.max(end);
        }
        // Raw text needs a trained end token. A template writes its own.
        if is_raw && trained.last().is_some_and(|last| last.end >= text.len()) {
            if !ids.last().is_some_and(|last| self.end_tokens.contains(last)) {
                ids.push(*self.end_tokens.first().context("the model has no end token to put after a text")?);
            }
            mask.truncate(ids.len() - 1);
            mask.push(!mask.is_empty());
        }
        Ok(EncodedTranscript { ids, mask, drops_reasoning })
    }

    fn render_transcript(&self, transcript: &Transcript, inputs: TemplateInputs) -> Result<RenderedTranscript> {
        match transcript {
            Transcript::Text { prompt, completion } => {
                ensure!(
                    inputs.tools.is_none_or(<[Value]>::is_empty),
                    "it has `tools`, but it is raw text, which gets no chat template; give it as messages, or remove the \
                     column"
                );
                let after_prompt = prompt.len()..usize::MAX;
                let text = format!("{prompt}{completion}");
                Ok(RenderedTranscript { text, trained: vec![after_prompt], is_raw: true, drops_reasoning: false })
            }
            Transcript::Chat { messages, prompt } => {
                let chat = RenderedChat::new(&self.chat, messages, inputs)?;
                let mut trained = chat.trained_turns(*prompt)?;
                let mut text = chat.text;
                if self.leaves_turns_open() {
                    text.extend(self.missing_end_token(messages, inputs));
                    self.include_end_tokens(&text, &mut trained);
                }
                Ok(RenderedTranscript {
                    text,
                    trained,
                    is_raw: !self.has_template(),
                    drops_reasoning: chat.drops_reasoning,
                })
            }
        }
    }
}
