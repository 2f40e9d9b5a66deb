//! Cheap estimates of token counts, for prompts that are well within a limit or far beyond it. Tokenizing a million
//! prompts in full takes minutes, and tokenizing a text needs about 160 times its size in memory.

use std::collections::HashMap;

use anyhow::Result;

use crate::tokenizer::windows::{WINDOW_BYTES, windows};
use crate::{Row, Tokenizer};

/// Longer pieces seldom recur, so they are not cached.
const MAX_CACHED_PIECE_BYTES: usize = 48;
const MAX_CACHED_PIECES: usize = 1 << 15;

/// Estimates a prompt's length as the sum of its words' token counts, which are cached. For byte-level BPE, whose
/// tokens do not span words, the sum is an upper bound. For other tokenizers it is only close, so callers leave a
/// margin.
pub struct LengthEstimator<'a> {
    tokenizer: &'a Tokenizer,
    /// The number of rows in the model's embedding.
    vocab_size: usize,
    /// The token count of each piece seen so far, or `None` if it has a token outside the model's vocabulary.
    pieces: HashMap<Box<str>, Option<usize>>,
}

impl<'a> LengthEstimator<'a> {
    pub fn new(tokenizer: &'a Tokenizer, vocab_size: usize) -> Self {
        Self { tokenizer, vocab_size, pieces: HashMap::new() }
    }

    /// Returns `None` if the prompt must be tokenized in full, because the estimate exceeds `max_tokens` or a token is
    /// outside the model's vocabulary.
    pub fn estimate(&mut self, row: &Row, max_tokens: usize) -> Result<Option<usize>> {
        let text = self.tokenizer.render_prompt(row)?;
        // Every piece but the first starts with a space, or with the `<` of a special token.
        let starts = text.match_indices([' ', '<']).map(|(at, _)| at);
        let mut start = 0;
        let mut tokens = 0;
        for end in starts.chain([text.len()]) {
            match self.count(&text[start..end])? {
                Some(count) if tokens + count <= max_tokens => tokens += count,
                _ => return Ok(None),
            }
            start = end;
        }
        Ok(Some(tokens))
    }

    fn count(&mut self, piece: &str) -> Result<Option<usize>> {
        if let Some(&known) = self.pieces.get(piece) {
            return Ok(known);
        }
        // There are too many distinct numbers to cache. A piece never has more tokens than bytes, so its length is a
        // bound.
        if piece.len() > WINDOW_BYTES || piece.bytes().filter(u8::is_ascii_digit).count() > 2 {
            return Ok(Some(piece.len()));
        }
        let ids = self.tokenizer.encode(piece)?;
        let tokens = ids.iter().all(|&id| (id as usize) < self.vocab_size).then_some(ids.len());
        if piece.len() <= MAX_CACHED_PIECE_BYTES && self.pieces.len() < MAX_CACHED_PIECES {
            self.pieces.insert(piece.into(), tokens);
        }
        Ok(tokens)
    }
}

/// Estimates the number of tokens in a long text from up to eight evenly spaced windows.
pub fn estimate_token_count(tokenizer: &Tokenizer, text: &str) -> Result<usize> {
    let windows = windows(text);
    let sample = || windows.iter().step_by(windows.len().div_ceil(8));
    let tokens: usize = sample().map(|window| tokenizer.count(window)).sum::<Result<_>>()?;
    Ok(tokens * text.len() / sample().map(|window| window.len()).sum::<usize>().max(1))
}
