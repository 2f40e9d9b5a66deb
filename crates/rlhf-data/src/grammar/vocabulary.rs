//! Describes a tokenizer to llguidance.

use std::sync::Arc;

use anyhow::{Context, Result};
use llguidance::token_bytes_from_tokenizer_json;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use serde_json::json;

struct Vocabulary {
    trie: TokTrie,
    tokenizer: tokenizers::Tokenizer,
}

pub fn token_environment(tokenizer: &tokenizers::Tokenizer, end_tokens: &[u32]) -> Result<TokEnv> {
    let &first_end_token = end_tokens.first().context("the model has no end token")?;
    let mut description = serde_json::to_value(tokenizer)?;
    // llguidance recognises a byte-level decoder only if it stands alone.
    let decoders = description["decoder"]["decoders"].as_array();
    if decoders.is_some_and(|decoders| decoders.iter().any(|decoder| decoder["type"] == "ByteLevel")) {
        description["decoder"] = json!({"type": "ByteLevel"});
    }
    let mut tokens = token_bytes_from_tokenizer_json(&description).context("its tokens are not sequences of bytes")?;
    // An end token that is not special could otherwise be sampled as part of a string.
    for &id in end_tokens {
        tokens.resize(tokens.len().max(id as usize + 1), Vec::new());
        let bytes = &mut tokens[id as usize];
        if bytes.len() < 2 || bytes[0] != TokTrie::SPECIAL_TOKEN_MARKER {
            *bytes = [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<end {id}>").as_bytes()].concat();
        }
    }
    let info = TokRxInfo::new(tokens.len() as u32, first_end_token);
    let trie = TokTrie::from(&info, &tokens).with_eos_tokens(end_tokens);
    Ok(Arc::new(Vocabulary { trie, tokenizer: tokenizer.clone() }))
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Tokenizes text that the grammar forces. The tokenizer's own result is what the model knows best, but it is used
    /// only if it spells exactly these bytes. It may add a space, or read a special token in them.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let encoding = str::from_utf8(bytes).ok().and_then(|text| self.tokenizer.encode_fast(text, false).ok());
        match encoding {
            Some(encoding) if encoding.get_ids().iter().flat_map(|&id| self.trie.token(id)).eq(bytes) => {
                encoding.get_ids().into()
            }
            _ => self.trie.greedy_tokenize(bytes),
        }
    }
}
