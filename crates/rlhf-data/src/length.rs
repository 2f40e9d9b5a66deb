//! Tells cheaply that a prompt is well within a limit, or far past it. Tokenizing a million prompts whole would take
//! minutes, and one text takes some 160 times its size in memory.

use std::collections::HashMap;

use anyhow::Result;

use crate::tokenizer::long::{WINDOW_BYTES, windows};
use crate::{Row, Tokenizer};

/// Longer pieces seldom recur.
const MOST_PIECE_BYTES: usize = 48;
const MOST_PIECES: usize = 1 << 15;

/// Adds up the tokens of a prompt's words, each of which is tokenized once. For byte-level BPE, whose tokens stop at
/// words, the sum is no less than the true length. For any tokenizer it is near it, so callers leave a margin.
pub struct LengthEstimator<'a> {
    tokenizer: &'a Tokenizer,
    /// The model's.
    vocabulary: usize,
    pieces: HashMap<Box<str>, Option<usize>>,
}

impl<'a> LengthEstimator<'a> {
    pub fn new(tokenizer: &'a Tokenizer, vocabulary: usize) -> Self {
        Self { tokenizer, vocabulary, pieces: HashMap::new() }
    }

    /// `None` for a prompt that needs a closer look: it passes `most`, or has a token that the model lacks.
    pub fn estimate(&mut self, row: &Row, most: usize) -> Result<Option<usize>> {
        let text = self.tokenizer.render_prompt(row)?;
        // Every piece but the first starts with a space, or with the `<` of a special token.
        let starts = text.match_indices([' ', '<']).map(|(at, _)| at);
        let mut start = 0;
        let mut tokens = 0;
        for end in starts.chain([text.len()]) {
            match self.count(&text[start..end])? {
                Some(count) if tokens + count <= most => (start, tokens) = (end, tokens + count),
                _ => return Ok(None),
            }
        }
        Ok(Some(tokens))
    }

    fn count(&mut self, piece: &str) -> Result<Option<usize>> {
        if let Some(&known) = self.pieces.get(piece) {
            return Ok(known);
        }
        // Numbers are too many to keep, and no byte is more than one token.
        if piece.len() > WINDOW_BYTES || piece.bytes().filter(u8::is_ascii_digit).count() > 2 {
            return Ok(Some(piece.len()));
        }
        let ids = self.tokenizer.encode(piece)?;
        let tokens = ids.iter().all(|&id| (id as usize) < self.vocabulary).then_some(ids.len());
        if piece.len() <= MOST_PIECE_BYTES && self.pieces.len() < MOST_PIECES {
            self.pieces.insert(piece.into(), tokens);
        }
        Ok(tokens)
    }
}

/// About how many tokens a long text has, by a few stretches of it.
pub fn count_tokens(tokenizer: &Tokenizer, text: &str) -> Result<usize> {
    let windows = windows(text);
    let sample = || windows.iter().step_by(windows.len().div_ceil(8));
    let tokens: usize = sample().map(|window| tokenizer.count(window)).sum::<Result<_>>()?;
    Ok(tokens * text.len() / sample().map(|window| window.len()).sum::<usize>().max(1))
}
