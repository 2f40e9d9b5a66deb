//! Tells quickly that a prompt is well within a limit. Tokenizing a million prompts whole would take minutes.

use std::collections::HashMap;

use anyhow::Result;

use crate::{Message, Tokenizer};

/// Longer pieces seldom recur.
const MOST_PIECE_BYTES: usize = 48;
const MOST_PIECES: usize = 1 << 15;

/// Adds up the tokens of a prompt's words, each of which is tokenized once. For byte-level BPE, whose tokens stop at
/// words, the sum is no less than the true length. For any tokenizer it is near it, so callers leave a margin.
pub struct LengthEstimator<'a> {
    tokenizer: &'a Tokenizer,
    pieces: HashMap<Box<str>, usize>,
}

impl<'a> LengthEstimator<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, pieces: HashMap::new() }
    }

    pub fn estimate(&mut self, messages: &[Message]) -> Result<usize> {
        let text = self.tokenizer.render(messages, true)?;
        // Every piece but the first starts with a space, or with the `<` of a special token.
        let starts = text.match_indices([' ', '<']).map(|(at, _)| at);
        let (mut start, mut tokens) = (0, 0);
        for end in starts.chain([text.len()]) {
            tokens += self.count(&text[start..end])?;
            start = end;
        }
        Ok(tokens)
    }

    fn count(&mut self, piece: &str) -> Result<usize> {
        if let Some(&known) = self.pieces.get(piece) {
            return Ok(known);
        }
        // Numbers are too many to keep, and no byte is more than one token.
        if piece.bytes().filter(u8::is_ascii_digit).count() > 2 {
            return Ok(piece.len());
        }
        let tokens = self.tokenizer.encode(piece)?.len();
        if piece.len() <= MOST_PIECE_BYTES && self.pieces.len() < MOST_PIECES {
            self.pieces.insert(piece.into(), tokens);
        }
        Ok(tokens)
    }
}
