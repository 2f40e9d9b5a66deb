//! Finds stop texts at the end of a response as that grows.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;
use rlhf_data::Tokenizer;
use rlhf_model::SampledToken;

pub struct StopTexts<'a> {
    texts: Vec<String>,
    tokenizer: &'a Tokenizer,
    /// Those that are special tokens, which decoding leaves out.
    special: Vec<u32>,
    /// For each token seen so far, whether it could be the one that completes a text. Few are, which saves decoding.
    could_complete: RefCell<HashMap<u32, bool>>,
}

impl<'a> StopTexts<'a> {
    pub fn new(texts: Vec<String>, tokenizer: &'a Tokenizer) -> Result<Self> {
        let mut special = Vec::new();
        for text in &texts {
            if let [token] = tokenizer.encode(text)?[..]
                && tokenizer.decode(&[token; 2])?.is_empty()
            {
                special.push(token);
            }
        }
        Ok(Self { texts, tokenizer, special, could_complete: RefCell::default() })
    }

    /// Whether the last token completes a text, given that none before it has.
    pub fn end(&self, tokens: &[SampledToken]) -> Result<bool> {
        let Some(&SampledToken { token, .. }) = tokens.last().filter(|_| !self.texts.is_empty()) else {
            return Ok(false);
        };
        if self.special.contains(&token) || !self.could_complete(token)? {
            return Ok(self.special.contains(&token));
        }
        // A token has at least a byte, unless it is special. A decoder may drop the first one's space.
        let most = 2 * self.texts.iter().map(String::len).max().unwrap_or(0) + 1;
        let tail: Vec<u32> = tokens[tokens.len().saturating_sub(most)..].iter().map(|drawn| drawn.token).collect();
        let tail = self.tokenizer.decode(&tail)?;
        Ok(self.texts.iter().any(|text| tail.contains(text)))
    }

    fn could_complete(&self, token: u32) -> Result<bool> {
        if let Some(&known) = self.could_complete.borrow().get(&token) {
            return Ok(known);
        }
        // Twice, so that one keeps its space. Part of a character decodes to something outside ASCII.
        let own = self.tokenizer.decode(&[token; 2])?;
        let could = !own.is_ascii() || own.chars().any(|letter| self.texts.iter().any(|text| text.ends_with(letter)));
        self.could_complete.borrow_mut().insert(token, could);
        Ok(could)
    }
}
