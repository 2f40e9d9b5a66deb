//! A model's own tokenizer, chat template and end tokens.

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail, ensure};
use serde_json::{Map, Value, json};
use tokenizers::{AddedToken, TruncationDirection, TruncationParams};

use crate::Message;
use crate::template::Template;

/// BERT's list of word pieces, which serves where there is no `tokenizer.json`.
pub(crate) const VOCABULARY: &str = "vocab.txt";
/// What transformers reads, besides the config and the weights. One of the first two is needed.
pub(crate) const FILES: [&str; 7] = [
    "tokenizer.json",
    VOCABULARY,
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
        let config = read_json(folder, "tokenizer_config.json")?;
        let mut inner = match [FILES[0], VOCABULARY].map(|file| folder.join(file)) {
            [path, _] if path.exists() => {
                let bytes = std::fs::read(path).context("cannot read tokenizer.json")?;
                ensure!(
                    !bytes.starts_with(b"version https://git-lfs"),
                    "tokenizer.json is a Git LFS pointer; run `git lfs pull`"
                );
                tokenizers::Tokenizer::from_bytes(bytes).map_err(Error::msg).context("tokenizer.json is damaged")?
            }
            [_, path] if path.exists() => word_pieces(&path, &config).context("vocab.txt is damaged")?,
            _ => bail!("there is no tokenizer.json; save the tokenizer again with transformers' save_pretrained"),
        };
        // The file may carry limits from whoever saved it, which transformers does not apply either.
        inner.with_padding(None).with_truncation(None).map_err(Error::msg)?;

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

    /// The prompt of a rollout dump, and whether its special tokens could be put back. They can if the chat that was
    /// guessed for it gives the very same text; otherwise the text is used as it is.
    pub fn encode_templated(&self, text: &str, guess: &[Message]) -> Result<(Vec<u32>, bool)> {
        match self.encode_prompt(guess) {
            Ok(ids) if self.decode(&ids)? == text => Ok((ids, true)),
            _ => Ok((self.encode_with(text, !self.has_template())?, false)),
        }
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
        let encoding = match second {
            Some(second) => self.inner.encode_fast((first, second), special_tokens),
            None => self.inner.encode_fast(first, special_tokens),
        };
        let encoding = encoding.map_err(Error::msg)?;
        Ok((encoding.get_ids().into(), encoding.get_type_ids().into(), !encoding.get_overflowing().is_empty()))
    }

    /// One more than the largest id.
    pub fn size(&self) -> usize {
        self.inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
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

/// BERT's tokenizer, as transformers builds it.
fn word_pieces(path: &Path, config: &Value) -> Result<tokenizers::Tokenizer> {
    let text = std::fs::read_to_string(path)?;
    let vocabulary: Map<String, Value> =
        text.lines().zip(0..).map(|(piece, id): (_, u32)| (piece.into(), id.into())).collect();
    let token = |name: &str, default: &'static str| config[name].as_str().unwrap_or(default).to_owned();
    let with_id = |token: String| {
        anyhow::Ok(json!([token, vocabulary.get(&token).with_context(|| format!("it has no {token}"))?]))
    };
    let (start, end, unknown) = (token("cls_token", "[CLS]"), token("sep_token", "[SEP]"), token("unk_token", "[UNK]"));
    let description = json!({
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": config["tokenize_chinese_chars"].as_bool().unwrap_or(true),
            "strip_accents": config["strip_accents"].as_bool(),
            "lowercase": config["do_lower_case"].as_bool().unwrap_or(true),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": with_id(start.clone())?, "sep": with_id(end.clone())?},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    });
    let mut tokenizer = tokenizers::Tokenizer::from_bytes(description.to_string()).map_err(Error::msg)?;
    let special = [start, end, unknown, token("pad_token", "[PAD]"), token("mask_token", "[MASK]")];
    let special =
        special.into_iter().filter(|token| vocabulary.contains_key(token)).map(|token| AddedToken::from(token, true));
    tokenizer.add_special_tokens(special.collect::<Vec<_>>()).map_err(Error::msg)?;
    Ok(tokenizer)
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
