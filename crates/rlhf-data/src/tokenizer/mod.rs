//! A model's own tokenizer, chat templates and end tokens.

mod dialogue;
mod files;
pub(crate) mod long;
mod vocabulary;

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use chrono::NaiveDateTime;
use serde_json::{Map, Value, json};
use tokenizers::{TruncationDirection, TruncationParams};

pub use self::dialogue::TextStream;
use self::files::Files;
use self::long::shortened;
use crate::chat::{Chat, ChatOptions, MARK, TemplateInputs};
use crate::coverage::Coverage;
use crate::hub::names::{GENERATION, TOKENIZER};
use crate::reasoning::with_tags;
use crate::record::common_start;
use crate::turns::Rendering;
use crate::{Message, Row, Transcript, sha256};

pub struct Tokenizer {
    folder: PathBuf,
    /// As an export has them.
    files: Files,
    inner: tokenizers::Tokenizer,
    size: usize,
    chat: Chat,
    end_tokens: Vec<u32>,
    /// The special token with which the template closes the assistant's last turn.
    turn_end: Option<u32>,
    /// The model's `config.json`.
    model: Map<String, Value>,
    fingerprint: String,
}

/// A row's prompt as token ids.
pub struct Prompt {
    pub ids: Vec<u32>,
    /// It is far past the limit, so only enough of its start and its end to be cut to the limit is here.
    pub is_shortened: bool,
    /// It is from a rollout dump, and its special tokens could not be put back.
    pub lacks_special_tokens: bool,
}

/// A transcript as token ids. Each `[tokens]`.
pub struct Encoded {
    pub ids: Vec<u32>,
    /// Which are trained on. The first never is, since nothing predicts it.
    pub mask: Vec<bool>,
    /// Whether the template left out the reasoning of earlier turns.
    pub drops_reasoning: bool,
}

impl Tokenizer {
    /// With the model's own templates.
    pub fn load(folder: &Path, template_args: &Map<String, Value>) -> Result<Self> {
        Self::load_with(folder, ChatOptions { template: None, args: template_args })
    }

    pub fn load_with(folder: &Path, options: ChatOptions) -> Result<Self> {
        Self::load_adapted(folder, None, options)
    }

    /// An `adapter`'s folder has the tokenizer and the templates that it was trained with, which win over its base's.
    pub fn load_adapted(folder: &Path, adapter: Option<&Path>, options: ChatOptions) -> Result<Self> {
        let failure = || format!("cannot load the tokenizer in {}", adapter.unwrap_or(folder).display());
        Self::read(folder, adapter, options).with_context(failure)
    }

    fn read(folder: &Path, adapter: Option<&Path>, options: ChatOptions) -> Result<Self> {
        let mut files = Files::read(folder)?;
        if let Some(adapter) = adapter {
            files.overlay(Files::read(adapter)?)?;
        }
        let path = folder.join("config.json");
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
        let mut model: Map<String, Value> =
            path.exists().then(read).transpose().context("config.json")?.unwrap_or_default();
        // A vision-language model keeps its language model's fields apart.
        for (key, value) in model.get("text_config").and_then(Value::as_object).cloned().unwrap_or_default() {
            if model.get(&key).is_none_or(Value::is_null) {
                model.insert(key, value);
            }
        }
        let mut inner = vocabulary::build(&files)?;
        let rows = model.get("vocab_size").and_then(Value::as_u64).unwrap_or(u64::MAX);
        // Gemma 3's text models have no row for the family's image token. A prompt that holds such a token is refused.
        let is_needed = |(token, id): &(String, u32)| {
            u64::from(*id) < rows || !inner.get_added_vocabulary().is_special_token(token)
        };
        let size =
            inner.get_vocab(true).into_iter().filter(is_needed).map(|(_, id)| id as usize + 1).max().unwrap_or(0);
        let model_type = model.get("model_type").and_then(Value::as_str).unwrap_or_default();
        let named = vocabulary::add_tokens(&mut inner, &files, model_type)?;

        let own_end = named.get("eos_token").and_then(|token| inner.token_to_id(token.as_str()?));
        let mut end_tokens = Vec::from_iter(own_end.filter(|&id| u64::from(id) < rows));
        for id in files::end_tokens(&files.json(GENERATION)?).chain(files::end_tokens(&model)) {
            end_tokens.extend((!end_tokens.contains(&id)).then_some(id));
        }
        files.set_end_tokens(&end_tokens, &model)?;

        let own = files.templates()?;
        let sources = options.apply(own.clone())?;
        if sources != own {
            files.set_templates(&sources)?;
        }
        let fingerprint = sha256(json!([sources, end_tokens]).to_string());
        let chat = Chat::new(&sources, named, options.args)?;
        let mut tokenizer =
            Self { folder: folder.into(), files, inner, size, chat, end_tokens, turn_end: None, model, fingerprint };
        tokenizer.turn_end = tokenizer.find_turn_end().filter(|&id| u64::from(id) < rows);
        Ok(tokenizer)
    }

    fn find_turn_end(&self) -> Option<u32> {
        let chat = [Message::user("?"), Message::new("assistant", MARK)];
        let text = self.render(&chat, false).ok()?;
        let first = *self.encode(text.split_once(MARK)?.1.trim_start()).ok()?.first()?;
        self.special_token(first).map(|_| first)
    }

    /// Makes the token that closes a turn an end token, in its exports too. A base model's own end only documents.
    pub fn stop_at_turn_end(&mut self) -> Result<()> {
        self.end_tokens.extend(self.turn_end.filter(|id| !self.end_tokens.contains(id)));
        self.files.set_end_tokens(&self.end_tokens, &self.model)
    }

    /// The token to put after a response that is given as text.
    pub fn response_end(&self) -> Option<u32> {
        self.turn_end.filter(|id| self.end_tokens.contains(id)).or(self.end_tokens.first().copied())
    }

    /// Every token that ends a response. The first is the one that ends a document.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// Of the templates and the end tokens. Runs store it, so what goes into it must stay the same in every release.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    pub fn has_template(&self) -> bool {
        self.chat.has_template()
    }

    /// Whether its templates have a place for tools.
    pub fn reads_tools(&self) -> bool {
        self.chat.reads_tools()
    }

    /// Whether the model goes on with an assistant's message that ends a prompt, and does not begin another.
    pub fn continues_final_message(&self) -> bool {
        self.chat.continues()
    }

    pub fn reads_clock(&self) -> bool {
        self.chat.reads_clock()
    }

    /// The time that its templates see. Until it is set, that is when they were loaded.
    pub fn set_clock(&mut self, now: NaiveDateTime) {
        self.chat.set_clock(now);
    }

    /// The text that the model sees. With no template, that is the messages' contents, one a line.
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        self.chat.render(
            messages.iter().map(Message::for_template).collect(),
            TemplateInputs::default(),
            add_generation_prompt,
        )
    }

    /// A finished chat, as transformers renders it. With `keeps_reasoning`, it is as a demonstration or a pair is.
    pub fn render_chat(&self, messages: &[Value], inputs: TemplateInputs, keeps_reasoning: bool) -> Result<String> {
        let mut messages = messages.to_vec();
        if keeps_reasoning {
            self.chat.reasoning().keep_last(&mut messages)?;
        }
        self.chat.render(messages, inputs, false).map(with_tags)
    }

    /// The same for a row's prompt, with its tools.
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

    /// Refuses a prompt of which the template leaves something out, or of the `inputs`. Says whether it leaves out the
    /// reasoning of earlier turns.
    pub fn require_whole_prompt(&self, row: &Row, inputs: TemplateInputs) -> Result<bool> {
        let messages = self.prompt_messages(row);
        Coverage::of(&self.chat, &messages, inputs, true).require_whole(&self.chat, &messages, true)
    }

    /// `limit` is the most tokens that will be kept. Of a prompt that is far past it, not all is tokenized.
    pub fn encode_prompt(&self, row: &Row, limit: usize) -> Result<Prompt> {
        let encode = |text: &str, lacks_special_tokens| {
            let short = shortened(self, text, limit)?;
            // A template writes the start token itself; without one, that is the tokenizer's job.
            let ids = self.encode_with(short.as_deref().unwrap_or(text), !self.has_template())?;
            anyhow::Ok(Prompt { ids, is_shortened: short.is_some(), lacks_special_tokens })
        };
        let rendered = || encode(&self.render_prompt(row)?, false);
        match (&row.prompt_ids, &row.templated_prompt) {
            (Some(ids), _) => Ok(Prompt { ids: ids.clone(), is_shortened: false, lacks_special_tokens: false }),
            (None, None) => rendered(),
            // The chat that was guessed for a dumped prompt is right if it gives the very same text.
            (None, Some(text)) => match rendered() {
                Ok(prompt) if self.decode(&prompt.ids)? == *text => Ok(prompt),
                _ => encode(text, true),
            },
        }
    }

    /// The whole is tokenized at once, and a token that reaches into a trained span is trained on. A text that is far
    /// longer than `limit` tokens loses its middle, but keeps more than that many at each end.
    pub fn encode_transcript(&self, transcript: &Transcript, inputs: TemplateInputs, limit: usize) -> Result<Encoded> {
        let mut drops_reasoning = false;
        let (text, spans, is_raw) = match transcript {
            Transcript::Text { prompt, completion } => {
                ensure!(
                    inputs.tools.is_none_or(<[Value]>::is_empty),
                    "it has `tools`, and is text that no chat template writes; give it as messages, or remove the \
                     column"
                );
                let span = prompt.len()..usize::MAX;
                (format!("{prompt}{completion}"), vec![span], true)
            }
            Transcript::Chat { messages, prompt } => {
                let rendering = Rendering::new(&self.chat, messages, inputs)?;
                let spans = rendering.trained_turns(*prompt)?;
                drops_reasoning = rendering.drops_reasoning;
                (rendering.text, spans, !self.has_template())
            }
        };
        let short = shortened(self, &text, limit)?;
        let kept = short.as_deref().unwrap_or(&text);
        let head = common_start(&text, kept).len();
        let lost = text.len() - kept.len();
        let moved = |at: usize| at.min(head.max(at.saturating_sub(lost)));
        let encoding = self.inner.encode(kept, is_raw).map_err(Error::msg)?;
        let mut ids = encoding.get_ids().to_vec();
        let mut mask = Vec::new();
        let mut covered = 0;
        for &(start, end) in encoding.get_offsets() {
            // Some tokenizers leave a token's spaces out of its offsets.
            let start = start.min(covered);
            let next = spans.get(spans.partition_point(|span| moved(span.end) <= start));
            mask.push(!mask.is_empty() && next.is_some_and(|span| moved(span.start) < end));
            covered = covered.max(end);
        }
        // A template writes the end token itself.
        if is_raw && spans.last().is_some_and(|last| last.end >= text.len()) {
            if !ids.last().is_some_and(|last| self.end_tokens.contains(last)) {
                ids.push(*self.end_tokens.first().context("the model has no end token to put after a text")?);
            }
            mask.truncate(ids.len() - 1);
            mask.push(!mask.is_empty());
        }
        Ok(Encoded { ids, mask, drops_reasoning })
    }

    /// From now on, texts lose their start so as to fit, special tokens and all.
    pub fn cut_to(&mut self, max_length: usize) -> Result<()> {
        let params =
            TruncationParams { max_length, direction: TruncationDirection::Left, ..TruncationParams::default() };
        self.inner.with_truncation(Some(params)).map(drop).map_err(Error::msg)
    }

    /// As a classifier is given one text or a pair: the ids, each one's segment, and whether any were cut.
    pub fn encode_for_classifier(
        &self,
        first: &str,
        second: Option<&str>,
        special_tokens: bool,
    ) -> Result<(Vec<u32>, Vec<u32>, bool)> {
        let limit = self.inner.get_truncation().map_or(usize::MAX, |cut| cut.max_length);
        let short = shortened(self, first, limit)?;
        let first = short.as_deref().unwrap_or(first);
        let encoding = match second {
            Some(second) => self.inner.encode_fast((first, second), special_tokens),
            None => self.inner.encode_fast(first, special_tokens),
        };
        let encoding = encoding.map_err(Error::msg)?;
        Ok((encoding.get_ids().into(), encoding.get_type_ids().into(), !encoding.get_overflowing().is_empty()))
    }

    /// One more than the largest id in its own file. A config may add later ones that the model lacks and never needs.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Refuses a `model` whose embedding has fewer rows.
    pub fn require_room(&self, vocabulary: usize, model: &str) -> Result<()> {
        ensure!(
            self.size <= vocabulary,
            "the tokenizer of {model} has {} tokens, more than the {vocabulary} rows of its embedding \
             (`vocab_size`); use the model's own tokenizer, or resize the embedding",
            self.size
        );
        Ok(())
    }

    /// Adds no special tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, false)
    }

    /// The same where only the first `limit` tokens need be right.
    pub fn encode_start(&self, text: &str, limit: usize) -> Result<Vec<u32>> {
        self.encode(shortened(self, text, limit)?.as_deref().unwrap_or(text))
    }

    /// A text that no template has written, with any start token.
    pub fn encode_raw(&self, text: &str, limit: usize) -> Result<Vec<u32>> {
        self.encode_with(shortened(self, text, limit)?.as_deref().unwrap_or(text), true)
    }

    fn encode_with(&self, text: &str, special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, special_tokens).map_err(Error::msg)?.get_ids().to_vec())
    }

    /// Its tokens, with any that `cut_to` would take.
    pub(crate) fn count(&self, text: &str) -> Result<usize> {
        let encoding = self.inner.encode_fast(text, false).map_err(Error::msg)?;
        Ok(encoding.len() + encoding.get_overflowing().iter().map(|cut| cut.len()).sum::<usize>())
    }

    /// Leaves out special tokens, and ids that only the embedding has.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(Error::msg)
    }

    /// With the special tokens.
    pub fn decode_all(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(Error::msg)
    }

    /// Whether the tokenizer in `folder`, if there is one, gives each of our tokens the same id. With `may_lack`, only
    /// those that it has count.
    pub fn agrees_with(&self, folder: &Path, may_lack: bool) -> Result<bool> {
        if folder == self.folder || !folder.join(TOKENIZER).exists() {
            return Ok(true);
        }
        let other = Files::read(folder).and_then(|files| vocabulary::build(&files));
        let other = other.with_context(|| format!("cannot load the tokenizer in {}", folder.display()))?;
        let agrees = |(token, &id): (&String, &u32)| other.token_to_id(token).map_or(may_lack, |other| other == id);
        Ok(self.inner.get_vocab(true).iter().filter(|&(_, &id)| (id as usize) < self.size).all(agrees))
    }

    /// Writes its files beside an exported model, as they were when it was loaded, but for the templates and end tokens
    /// that are in use.
    pub fn copy_to(&self, folder: &Path) -> Result<()> {
        self.files.write(folder)
    }
}

/// The same as [`Tokenizer::reads_clock`], without building the tokenizer.
pub fn reads_clock(folder: &Path) -> Result<bool> {
    Ok(Chat::new(&Files::read(folder)?.templates()?, Map::new(), &Map::new())?.reads_clock())
}
