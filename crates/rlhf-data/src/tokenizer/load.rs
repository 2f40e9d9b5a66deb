//! Builds a [`Tokenizer`] from a model's folder.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::files::{TokenizerFiles, eos_token_ids};
use super::{Tokenizer, vocabulary};
use crate::chat::{ChatOptions, ChatRenderer, SENTINEL};
use crate::hash::sha256;
use crate::hub::names::GENERATION_CONFIG;
use crate::message::Message;

impl Tokenizer {
    /// Loads a tokenizer with the model's own chat templates.
    pub fn load(folder: &Path, template_args: &Map<String, Value>) -> Result<Self> {
        Self::load_with(folder, ChatOptions { template: None, args: template_args })
    }

    pub fn load_with(folder: &Path, options: ChatOptions) -> Result<Self> {
        Self::load_adapted(folder, None, options)
    }

    /// Loads the tokenizer of a base model and an optional adapter. An adapter's folder has the tokenizer and templates
    /// that it was trained with, and those override the base model's.
    pub fn load_adapted(folder: &Path, adapter: Option<&Path>, options: ChatOptions) -> Result<Self> {
        let failure = || format!("cannot load the tokenizer in {}", adapter.unwrap_or(folder).display());
        Self::build(folder, adapter, options).with_context(failure)
    }

    fn build(folder: &Path, adapter: Option<&Path>, options: ChatOptions) -> Result<Self> {
        let mut files = TokenizerFiles::read(folder)?;
        if let Some(adapter) = adapter {
            files.overlay(TokenizerFiles::read(adapter)?)?;
        }
        let model_config = read_model_config(folder).context("config.json")?;
        let embedding_rows = model_config.get("vocab_size").and_then(Value::as_u64).unwrap_or(u64::MAX);
        let has_embedding = |id: &u32| u64::from(*id) < embedding_rows;

        let mut inner = vocabulary::build(&files)?;
        // Special tokens beyond the embedding do not count towards the size: Gemma 3's text models have no row for the
        // image token. A prompt that contains such a token is rejected later.
        let is_needed =
            |(token, id): &(String, u32)| has_embedding(id) || !inner.get_added_vocabulary().is_special_token(token);
        let size =
            inner.get_vocab(true).into_iter().filter(is_needed).map(|(_, id)| id as usize + 1).max().unwrap_or(0);
        let model_type = model_config.get("model_type").and_then(Value::as_str).unwrap_or_default();
        let named_tokens = vocabulary::add_tokens(&mut inner, &files, model_type)?;

        let eos_token = named_tokens.get("eos_token").and_then(|token| inner.token_to_id(token.as_str()?));
        let mut end_tokens = Vec::from_iter(eos_token.filter(has_embedding));
        for id in eos_token_ids(&files.json(GENERATION_CONFIG)?).chain(eos_token_ids(&model_config)) {
            if !end_tokens.contains(&id) {
                end_tokens.push(id);
            }
        }
        files.set_end_tokens(&end_tokens, &model_config)?;

        let model_templates = files.templates()?;
        let templates = options.apply(model_templates.clone())?;
        if templates != model_templates {
            files.set_templates(&templates)?;
        }
        let fingerprint = sha256(json!([templates, end_tokens]).to_string());
        let chat = ChatRenderer::new(&templates, named_tokens, options.args)?;
        let mut tokenizer = Self {
            folder: folder.into(),
            files,
            inner,
            size,
            chat,
            end_tokens,
            turn_end: None,
            model_config,
            fingerprint,
            grammars: Default::default(),
        };
        tokenizer.turn_end = tokenizer.find_turn_end().filter(has_embedding);
        Ok(tokenizer)
    }

    /// Finds the special token that the template writes right after the assistant's content.
    fn find_turn_end(&self) -> Option<u32> {
        let chat = [Message::user("?"), Message::new("assistant", SENTINEL)];
        let text = self.render(&chat, false).ok()?;
        let (_, after_content) = text.split_once(SENTINEL)?;
        let first = *self.encode(after_content.trim_start()).ok()?.first()?;
        self.special_token(first).is_some().then_some(first)
    }
}

/// Reads `config.json`, which may be missing. A vision-language model's `text_config` is merged into the top level.
fn read_model_config(folder: &Path) -> Result<Map<String, Value>> {
    let path = folder.join("config.json");
    if !path.exists() {
        return Ok(Map::new());
    }
    // Python writes `Infinity` into some configs, which JSON5 allows.
    let mut config: Map<String, Value> = json5::from_str(&std::fs::read_to_string(&path)?)?;
    for (key, value) in config.get("text_config").and_then(Value::as_object).cloned().unwrap_or_default() {
        if config.get(&key).is_none_or(Value::is_null) {
            config.insert(key, value);
        }
    }
    Ok(config)
}

/// Returns whether the chat template in `folder` uses the current date or time, without building the tokenizer.
pub fn reads_clock(folder: &Path) -> Result<bool> {
    let templates = TokenizerFiles::read(folder)?.templates()?;
    Ok(ChatRenderer::new(&templates, Map::new(), &Map::new())?.reads_clock())
}
