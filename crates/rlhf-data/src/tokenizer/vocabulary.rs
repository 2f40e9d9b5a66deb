//! Builds the underlying `tokenizers::Tokenizer`, and adds the tokens that the config files define.

use std::collections::BTreeMap;

use anyhow::{Context, Error, Result, bail, ensure};
use serde_json::{Map, Value, json};
use tokenizers::{AddedToken, Tokenizer};

use super::files::TokenizerFiles;
use crate::hub::names::{ADDED_TOKENS, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, VOCABULARY};

/// The default named special tokens of each transformers tokenizer class.
const CLASS_TOKENS: [(&str, &[(&str, &str)]); 3] = [
    ("gpt2", &[("bos_token", "<|endoftext|>"), ("eos_token", "<|endoftext|>"), ("unk_token", "<|endoftext|>")]),
    ("qwen2", &[("eos_token", "<|endoftext|>"), ("pad_token", "<|endoftext|>"), ("unk_token", "<|endoftext|>")]),
    ("llama", &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")]),
];

/// The commands that write `tokenizer.json` for a tokenizer of one of transformers' own classes.
const CONVERT_STANDARD: &str = "  pip install transformers sentencepiece protobuf tiktoken\n  \
    python -c \"from transformers import AutoTokenizer as A; A.from_pretrained('.').save_pretrained('.')\"";
/// The same for a tokenizer with code of its own, such as Kimi's. Only that code knows the pattern that splits text.
const CONVERT_TIKTOKEN: &str = "  pip install transformers tiktoken blobfile\n  \
    python -c \"import tiktoken; from transformers import AutoTokenizer as A; \
    from transformers.integrations.tiktoken import convert_tiktoken_to_fast as convert; \
    [e] = [e for e in vars(A.from_pretrained('.', trust_remote_code=True)).values() \
    if isinstance(e, tiktoken.Encoding)]; convert(e, '.')\"\n\
    That runs the model's own tokenizer code, which has to be built on tiktoken";

pub fn build(files: &TokenizerFiles) -> Result<Tokenizer> {
    let config = Value::Object(files.json(TOKENIZER_CONFIG)?);
    let mut tokenizer = match (files.bytes(TOKENIZER), files.bytes(VOCABULARY)) {
        (Some(bytes), _) => {
            ensure!(
                !bytes.starts_with(b"version https://git-lfs"),
                "tokenizer.json is a Git LFS pointer; run `git lfs pull`"
            );
            Tokenizer::from_bytes(bytes).map_err(Error::msg).context("tokenizer.json is damaged")?
        }
        (_, Some(bytes)) => {
            let built = str::from_utf8(bytes).map_err(Error::from).and_then(|text| word_piece_tokenizer(text, &config));
            built.context("vocab.txt is damaged")?
        }
        _ => bail!(
            "there is no tokenizer.json, and SentencePiece and tiktoken vocabularies are not read. To convert one, run \
             this in the model's folder, which `hf download NAME --local-dir FOLDER` makes for a model on the hub:\n{}",
            if config["auto_map"].is_null() { CONVERT_STANDARD } else { CONVERT_TIKTOKEN }
        ),
    };
    // The file may have padding and truncation settings from whoever saved it. transformers ignores them too.
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::msg)?;
    tokenizer.set_encode_special_tokens(config["split_special_tokens"] == true);
    Ok(tokenizer)
}

/// Adds the configs' tokens in the same order as transformers, because the order decides their ids. Returns the named
/// special tokens, such as `bos_token`.
pub fn add_tokens(tokenizer: &mut Tokenizer, files: &TokenizerFiles, model_type: &str) -> Result<Map<String, Value>> {
    let mut config = files.json(TOKENIZER_CONFIG)?;
    // Newer configs list every added token. Older ones spread them over two more files.
    let listed = config.remove("added_tokens_decoder");
    if listed.is_none() {
        config.extend(files.json(SPECIAL_TOKENS)?);
    }
    add_class_defaults(&mut config, tokenizer, model_type);
    let (named, others) = special_tokens(&config);

    let known = tokenizer.get_added_tokens_decoder();
    let mut by_id = BTreeMap::new();
    match listed {
        Some(listed) => {
            for (id, given) in listed.as_object().into_iter().flatten() {
                let entry = id.parse::<u64>().ok().zip(token(given, given["special"] == true));
                let (id, token) =
                    entry.with_context(|| format!("{TOKENIZER_CONFIG} has no token at `added_tokens_decoder.{id}`"))?;
                by_id.insert(id, token);
            }
        }
        None => {
            for (content, id) in files.json(ADDED_TOKENS)? {
                let id = id.as_u64().with_context(|| format!("{ADDED_TOKENS} has no id for `{content}`"))?;
                let is_special = others.iter().any(|other| other.content == content);
                by_id.insert(id, AddedToken::from(content, is_special));
            }
            by_id.retain(|_, token| known.values().all(|known| known.content != token.content));
        }
    }
    let mut added: Vec<AddedToken> = by_id.into_values().filter(|new| known.values().all(|old| old != new)).collect();
    for token in &mut added {
        token.special |= named.iter().any(|(_, named)| named.content == token.content);
    }
    for token in named.iter().map(|(_, token)| token).chain(&others) {
        if known.values().chain(&added).all(|other| other.content != token.content) {
            added.push(token.clone());
        }
    }
    tokenizer.add_tokens(added).map_err(Error::msg)?;
    Ok(named.into_iter().map(|(name, token)| (name, token.content.into())).collect())
}

/// Fills in the named tokens that the tokenizer's class has by default, if they are in the vocabulary.
fn add_class_defaults(config: &mut Map<String, Value>, tokenizer: &Tokenizer, model_type: &str) {
    let class = config.get("tokenizer_class").and_then(Value::as_str).unwrap_or(model_type);
    let class = class.to_lowercase().replace("qwen3", "qwen2");
    for (_, defaults) in CLASS_TOKENS.iter().filter(|(prefix, _)| class.starts_with(prefix)) {
        for &(name, token) in *defaults {
            if tokenizer.token_to_id(token).is_some() {
                config.entry(name).or_insert(token.into());
            }
        }
    }
}

/// Returns a config's named special tokens in transformers' order, and its additional special tokens.
fn special_tokens(config: &Map<String, Value>) -> (Vec<(String, AddedToken)>, Vec<AddedToken>) {
    const STANDARD_ORDER: [&str; 7] =
        ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
    let extra = ["extra_special_tokens", "additional_special_tokens"].into_iter().filter_map(|key| config.get(key));
    let by_name = config.iter().filter(|(name, _)| name.ends_with("_token"));
    let by_name = by_name.chain(extra.clone().filter_map(Value::as_object).flatten());
    let mut named: Vec<_> = by_name.filter_map(|(name, given)| Some((name.clone(), token(given, true)?))).collect();
    named.sort_by_key(|(name, _)| {
        STANDARD_ORDER.iter().position(|standard| standard == name).unwrap_or(STANDARD_ORDER.len())
    });
    (named, extra.filter_map(Value::as_array).flatten().filter_map(|given| token(given, true)).collect())
}

/// Parses a token from a string, or from an object that also says how it is matched.
fn token(given: &Value, special: bool) -> Option<AddedToken> {
    let content = given.as_str().or(given["content"].as_str()).filter(|content| !content.is_empty())?;
    Some(AddedToken {
        content: content.into(),
        single_word: given["single_word"] == true,
        lstrip: given["lstrip"] == true,
        rstrip: given["rstrip"] == true,
        normalized: given["normalized"].as_bool().unwrap_or(!special),
        special,
    })
}

/// Builds BERT's WordPiece tokenizer from `vocab.txt`, as transformers does.
fn word_piece_tokenizer(text: &str, config: &Value) -> Result<Tokenizer> {
    let vocabulary: Map<String, Value> =
        text.lines().zip(0..).map(|(piece, id): (_, u32)| (piece.into(), id.into())).collect();
    let token = |name: &str, default: &'static str| config[name].as_str().unwrap_or(default).to_owned();
    let with_id = |token: String| {
        anyhow::Ok(json!([token, vocabulary.get(&token).with_context(|| format!("it has no {token}"))?]))
    };
    let start = token("cls_token", "[CLS]");
    let end = token("sep_token", "[SEP]");
    let unknown = token("unk_token", "[UNK]");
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
    let mut tokenizer = Tokenizer::from_bytes(description.to_string()).map_err(Error::msg)?;
    let special = [start, end, unknown, token("pad_token", "[PAD]"), token("mask_token", "[MASK]")];
    let special =
        special.into_iter().filter(|token| vocabulary.contains_key(token)).map(|token| AddedToken::from(token, true));
    tokenizer.add_special_tokens(special.collect::<Vec<_>>()).map_err(Error::msg)?;
    Ok(tokenizer)
}
