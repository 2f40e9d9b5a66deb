//! A model's own tokenizer, chat template and end tokens.

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use crate::Message;
use crate::template::Template;

/// What transformers reads, besides the config and the weights. All but the first are optional.
pub(crate) const FILES: [&str; 6] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
];

pub struct Tokenizer {
    folder: PathBuf,
    inner: tokenizers::Tokenizer,
    template: Option<Template>,
    /// What the template sees besides the messages: `bos_token` and the like, and the user's arguments.
    variables: Map<String, Value>,
    end_tokens: Vec<u32>,
}

impl Tokenizer {
    pub fn load(folder: &Path, template_args: &Map<String, Value>) -> Result<Self> {
        Self::read(folder, template_args).with_context(|| format!("cannot load the tokenizer in {}", folder.display()))
    }

    fn read(folder: &Path, template_args: &Map<String, Value>) -> Result<Self> {
        let path = folder.join(FILES[0]);
        ensure!(
            path.exists(),
            "there is no tokenizer.json; save the tokenizer again with transformers' save_pretrained"
        );
        let mut inner =
            tokenizers::Tokenizer::from_file(path).map_err(Error::msg).context("tokenizer.json is damaged")?;
        // The file may carry limits from whoever saved it, which transformers does not apply either.
        inner.with_padding(None).with_truncation(None).map_err(Error::msg)?;

        let config = read_json(folder, "tokenizer_config.json")?;
        let mut variables = Map::new();
        for file in [&read_json(folder, "special_tokens_map.json")?, &config] {
            for name in ["bos_token", "eos_token", "pad_token", "unk_token"] {
                if let Some(token) = file[name].as_str().or(file[name]["content"].as_str()) {
                    variables.insert(name.into(), token.into());
                }
            }
        }
        let added = inner.get_added_vocabulary().get_vocab();
        let unmarked = variables.values().filter_map(Value::as_str).filter(|token| !added.contains_key(*token));
        let unmarked: Vec<_> =
            unmarked.filter(|t| inner.token_to_id(t).is_some()).map(|t| AddedToken::from(t, true)).collect();
        inner.add_special_tokens(unmarked).map_err(Error::msg)?;

        let mut end_tokens: Vec<u32> =
            variables.get("eos_token").and_then(|token| inner.token_to_id(token.as_str()?)).into_iter().collect();
        for file in ["generation_config.json", "config.json"] {
            let named = read_json(folder, file)?.get("eos_token_id").cloned().unwrap_or_default();
            let ids = named.as_array().map_or(std::slice::from_ref(&named), Vec::as_slice);
            for id in ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()) {
                end_tokens.extend((!end_tokens.contains(&id)).then_some(id));
            }
        }
        variables.extend(template_args.clone());
        let template = template_source(folder, &config)?.map(|source| Template::new(&source)).transpose();
        let template = template.context("its chat template cannot be parsed")?;
        Ok(Self { folder: folder.into(), inner, template, variables, end_tokens })
    }

    /// Every token that ends a response. The first is the one to append to a response given as text.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// The text that the model sees. With no template, that is the messages' contents, one a line.
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let Some(template) = &self.template else {
            return Ok(messages.iter().map(|message| message.content.as_str()).collect::<Vec<_>>().join("\n"));
        };
        let mut variables = self.variables.clone();
        variables.insert("messages".into(), json!(messages));
        variables.insert("add_generation_prompt".into(), add_generation_prompt.into());
        for unused in ["tools", "documents"] {
            variables.entry(unused).or_insert(Value::Null);
        }
        template.render(&variables)
    }

    pub fn encode_prompt(&self, messages: &[Message]) -> Result<Vec<u32>> {
        // A template writes the start token itself; without one, that is the tokenizer's job.
        self.encode_with(&self.render(messages, true)?, !self.has_template())
    }

    /// Adds no special tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, false)
    }

    fn encode_with(&self, text: &str, special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, special_tokens).map_err(Error::msg)?.get_ids().to_vec())
    }

    /// Leaves out special tokens, and ids that only the embedding has.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(Error::msg)
    }

    /// Whether the tokenizer in `folder`, if there is one, gives each token that both have the same id.
    pub fn agrees_with(&self, folder: &Path) -> Result<bool> {
        if folder == self.folder || !folder.join(FILES[0]).exists() {
            return Ok(true);
        }
        let other = Self::load(folder, &Map::new())?.inner;
        Ok(self
            .inner
            .get_vocab(true)
            .iter()
            .all(|(token, &id)| other.token_to_id(token).is_none_or(|other| other == id)))
    }

    /// Copies its files, as they were, beside an exported model.
    pub fn copy_to(&self, folder: &Path) -> Result<()> {
        for file in FILES.iter().filter(|file| self.folder.join(file).exists()) {
            // Not `fs::copy`, which would carry over a read-only mode.
            let copy = || std::fs::write(folder.join(file), std::fs::read(self.folder.join(file))?);
            copy().with_context(|| format!("cannot copy {file} to {}", folder.display()))?;
        }
        Ok(())
    }
}

/// `null` if the file does not exist.
fn read_json(folder: &Path, file: &str) -> Result<Value> {
    let path = folder.join(file);
    let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
    if path.exists() { read().with_context(|| format!("cannot read {file}")) } else { Ok(Value::Null) }
}

fn template_source(folder: &Path, config: &Value) -> Result<Option<String>> {
    let path = folder.join("chat_template.jinja");
    if path.exists() {
        return std::fs::read_to_string(path).map(Some).context("cannot read chat_template.jinja");
    }
    let separate = read_json(folder, "chat_template.json")?;
    let source = match [&config["chat_template"], &separate["chat_template"]].into_iter().find(|value| !value.is_null())
    {
        None => return Ok(None),
        Some(Value::Array(named)) => {
            named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"])
        }
        single => single,
    };
    Ok(Some(source.and_then(Value::as_str).context("its `chat_template` has no template named default")?.into()))
}
