//! A model's tokenizer, together with its chat templates and end tokens.
//!
//! This file has plain encoding and decoding. `load` builds the tokenizer, `rows` encodes prompts and transcripts,
//! `dialogue` supports multi-turn episodes, and `classifier` encodes inputs for reward models.

mod classifier;
mod dialogue;
mod files;
mod load;
mod rows;
mod stream;
mod vocabulary;
pub(crate) mod windows;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Error, Result, bail, ensure};
use chrono::NaiveDateTime;
use serde_json::{Map, Value};

pub use self::classifier::EncodedClassifierInput;
use self::files::TokenizerFiles;
pub use self::load::reads_clock;
pub use self::rows::{EncodedPrompt, EncodedTranscript};
pub use self::stream::TextStream;
use self::windows::without_middle;
use crate::chat::ChatRenderer;
use crate::grammar::{GrammarCompiler, GrammarMatcher};
use crate::hub::names::TOKENIZER;

pub struct Tokenizer {
    folder: PathBuf,
    /// The files to write beside an exported model.
    files: TokenizerFiles,
    inner: tokenizers::Tokenizer,
    size: usize,
    chat: ChatRenderer,
    end_tokens: Vec<u32>,
    /// The special token with which the template ends the assistant's last turn.
    turn_end: Option<u32>,
    /// The model's `config.json`.
    model_config: Map<String, Value>,
    fingerprint: String,
    /// This is built for the first constrained response. The error says why this tokenizer cannot have one.
    grammars: OnceLock<Result<GrammarCompiler, String>>,
}

impl Tokenizer {
    /// Adds the template's end-of-turn token to the end tokens, here and in exports. A base model's own end tokens only
    /// end documents.
    pub fn stop_at_turn_end(&mut self) -> Result<()> {
        if let Some(id) = self.turn_end
            && !self.end_tokens.contains(&id)
        {
            self.end_tokens.push(id);
        }
        self.files.set_end_tokens(&self.end_tokens, &self.model_config)
    }

    /// Returns the end token to append to a response that the data gives as text.
    pub fn response_end(&self) -> Option<u32> {
        self.turn_end.filter(|id| self.end_tokens.contains(id)).or(self.end_tokens.first().copied())
    }

    /// Returns every token that ends a response. The first is the one that ends a document.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// Returns a hash of the templates and the end tokens. Runs store it, so its definition must never change.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    pub fn has_template(&self) -> bool {
        self.chat.has_template()
    }

    /// Returns whether the chat template shows tool schemas to the model.
    pub fn reads_tools(&self) -> bool {
        self.chat.reads_tools()
    }

    /// Returns whether the model continues a prompt's final assistant message, instead of starting a new one.
    pub fn continues_final_message(&self) -> bool {
        self.chat.continues_final_message()
    }

    /// Returns whether the chat template uses the current date or time.
    pub fn reads_clock(&self) -> bool {
        self.chat.reads_clock()
    }

    /// Sets the time that the chat template sees. By default it is the time at which the template was loaded.
    pub fn pin_template_time(&mut self, now: NaiveDateTime) {
        self.chat.pin_time(now);
    }

    /// Returns one more than the largest id in the vocabulary file. A config may add later tokens, which the model may
    /// lack and never needs.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Fails if `model`'s embedding, which has `vocab_size` rows, is too small for this tokenizer.
    pub fn require_fits_embedding(&self, vocab_size: usize, model: &str) -> Result<()> {
        ensure!(
            self.size <= vocab_size,
            "the tokenizer of {model} has {} tokens, more than the {vocab_size} rows of its embedding \
             (`vocab_size`); use the model's own tokenizer, or resize the embedding",
            self.size
        );
        Ok(())
    }

    /// Encodes text without adding special tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, false)
    }

    /// Like [`Self::encode`], but only the first `limit` tokens are guaranteed to be right. A very long text is not
    /// tokenized in full.
    pub fn encode_start(&self, text: &str, limit: usize) -> Result<Vec<u32>> {
        self.encode(without_middle(self, text, limit)?.as_deref().unwrap_or(text))
    }

    /// Like [`Self::encode_start`], but adds special tokens such as BOS. It is for text that no template has rendered.
    pub fn encode_raw(&self, text: &str, limit: usize) -> Result<Vec<u32>> {
        self.encode_with(without_middle(self, text, limit)?.as_deref().unwrap_or(text), true)
    }

    fn encode_with(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, add_special_tokens).map_err(Error::msg)?.get_ids().to_vec())
    }

    /// Counts a text's tokens, including any that truncation would remove.
    pub(crate) fn count(&self, text: &str) -> Result<usize> {
        let encoding = self.inner.encode_fast(text, false).map_err(Error::msg)?;
        let truncated: usize = encoding.get_overflowing().iter().map(|overflow| overflow.len()).sum();
        Ok(encoding.len() + truncated)
    }

    /// Decodes ids, skipping special tokens and ids that exist only in the embedding.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(Error::msg)
    }

    /// Decodes ids, including special tokens.
    pub fn decode_with_special_tokens(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(Error::msg)
    }

    pub(crate) fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// Compiles a grammar, and returns a matcher at its start.
    pub fn grammar_matcher(&self, grammar: &str) -> Result<GrammarMatcher> {
        let build = || GrammarCompiler::new(&self.inner, &self.end_tokens).map_err(|error| format!("{error:#}"));
        match self.grammars.get_or_init(build) {
            Ok(compiler) => compiler.matcher(grammar),
            Err(reason) => bail!("decoding cannot be constrained with this tokenizer: {reason}"),
        }
    }

    /// Returns the token's text if it is a special token.
    pub fn special_token(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id).filter(|token| self.inner.get_added_vocabulary().is_special_token(token))
    }

    /// Returns whether the tokenizer in `folder` gives each of this tokenizer's tokens the same id. A folder without a
    /// tokenizer agrees. With `allow_missing`, tokens that the other tokenizer lacks are ignored.
    pub fn agrees_with(&self, folder: &Path, allow_missing: bool) -> Result<bool> {
        if folder == self.folder || !folder.join(TOKENIZER).exists() {
            return Ok(true);
        }
        let other = TokenizerFiles::read(folder).and_then(|files| vocabulary::build(&files));
        let other = other.with_context(|| format!("cannot load the tokenizer in {}", folder.display()))?;
        let agrees =
            |(token, &id): (&String, &u32)| other.token_to_id(token).map_or(allow_missing, |other| other == id);
        Ok(self.inner.get_vocab(true).iter().filter(|&(_, &id)| (id as usize) < self.size).all(agrees))
    }

    /// Writes the tokenizer's files beside an exported model. They are as they were loaded, except that they have the
    /// templates and end tokens now in use.
    pub fn copy_to(&self, folder: &Path) -> Result<()> {
        self.files.write(folder)
    }
}
