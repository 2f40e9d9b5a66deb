//! Detects stop strings at the end of a growing response.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;
use rlhf_data::Tokenizer;
use rlhf_model::SampledToken;

pub struct StopStrings<'a> {
    strings: Vec<String>,
    tokenizer: &'a Tokenizer,
    /// The stop strings that are special tokens. They are matched by id, because decoding omits them.
    special_tokens: Vec<u32>,
    /// For each token seen so far, whether it could complete a stop string. Few can, so most steps decode nothing.
    can_complete_cache: RefCell<HashMap<u32, bool>>,
}

impl<'a> StopStrings<'a> {
    pub fn new(strings: Vec<String>, tokenizer: &'a Tokenizer) -> Result<Self> {
        let mut special_tokens = Vec::new();
        for string in &strings {
            if let [token] = tokenizer.encode(string)?[..]
                && tokenizer.decode(&[token; 2])?.is_empty()
            {
                special_tokens.push(token);
            }
        }
        Ok(Self { strings, tokenizer, special_tokens, can_complete_cache: RefCell::default() })
    }

    /// Whether the last token completes a stop string. Call it after every token: it assumes that no earlier one did.
    pub fn should_stop(&self, tokens: &[SampledToken]) -> Result<bool> {
        if self.strings.is_empty() {
            return Ok(false);
        }
        let Some(last) = tokens.last() else { return Ok(false) };
        if self.special_tokens.contains(&last.token) {
            return Ok(true);
        }
        if !self.can_complete(last.token)? {
            return Ok(false);
        }
        // An ordinary token has at least one byte. The window has spare tokens, because special tokens have none, and a
        // decoder may drop the first token's leading space.
        let window = 2 * self.strings.iter().map(String::len).max().unwrap_or(0) + 1;
        let start = tokens.len().saturating_sub(window);
        let tail_ids: Vec<u32> = tokens[start..].iter().map(|sampled| sampled.token).collect();
        let tail = self.tokenizer.decode(&tail_ids)?;
        Ok(self.strings.iter().any(|string| tail.contains(string)))
    }

    fn can_complete(&self, token: u32) -> Result<bool> {
        if let Some(&cached) = self.can_complete_cache.borrow().get(&token) {
            return Ok(cached);
        }
        // The token is decoded twice in a row, so that the second copy keeps its leading space. A token that holds part
        // of a character decodes to something outside ASCII.
        let text = self.tokenizer.decode(&[token; 2])?;
        let ends_a_string = |character: char| self.strings.iter().any(|string| string.ends_with(character));
        let can_complete = !text.is_ascii() || text.chars().any(ends_a_string);
        self.can_complete_cache.borrow_mut().insert(token, can_complete);
        Ok(can_complete)
    }
}
