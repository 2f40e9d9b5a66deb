//! Predicts the next token from the n-grams of text that has been seen, as in prompt lookup decoding.

use std::collections::HashMap;

use crate::prefix::PrefixHash;

/// The lengths of the n-grams, longest first. A longer match predicts better.
pub const ORDERS: [usize; 4] = [8, 5, 3, 2];
const MAX_ORDER: usize = ORDERS[0];

/// The last tokens of a text, the newest first.
#[derive(Clone, Copy)]
pub struct Context([u32; MAX_ORDER]);

impl Context {
    /// The context at the start of a text. No vocabulary has this id.
    pub const EMPTY: Self = Self([u32::MAX; MAX_ORDER]);

    pub fn after(tokens: &[u32]) -> Self {
        let last = &tokens[tokens.len().saturating_sub(MAX_ORDER)..];
        last.iter().fold(Self::EMPTY, |context, &token| context.followed_by(token))
    }

    pub fn followed_by(mut self, token: u32) -> Self {
        self.0.rotate_right(1);
        self.0[0] = token;
        self
    }

    /// The hash of the last n tokens, for each n of [`ORDERS`]. A collision can only cause a wrong draft.
    fn hashes(self) -> [u32; ORDERS.len()] {
        let mut hash = PrefixHash::EMPTY;
        let by_length = self.0.map(|token| {
            hash = hash.extended(token);
            hash.0 as u32
        });
        ORDERS.map(|order| by_length[order - 1])
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    pub token: u32,
    /// The index in [`ORDERS`] of the n-gram that matched.
    pub order: usize,
}

/// The token that last followed each n-gram.
#[derive(Default)]
pub struct NgramTable(HashMap<u32, u32>);

impl NgramTable {
    /// Records `tokens`, which follow `context`, and returns the context after them.
    pub fn insert(&mut self, mut context: Context, tokens: &[u32]) -> Context {
        for &token in tokens {
            self.0.extend(context.hashes().map(|hash| (hash, token)));
            context = context.followed_by(token);
        }
        context
    }

    /// Returns the token that followed the longest n-gram that `context` ends with.
    pub fn predict(&self, context: Context) -> Option<Prediction> {
        let matching = |(order, hash)| Some(Prediction { token: *self.0.get(&hash)?, order });
        context.hashes().into_iter().enumerate().find_map(matching)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_match_wins_over_a_newer_one() {
        let mut table = NgramTable::default();
        table.insert(Context::EMPTY, &[1, 2, 3, 10, 4, 2, 3, 20]);
        let predict = |tokens: &[u32]| table.predict(Context::after(tokens)).map(|prediction| prediction.token);
        assert_eq!(predict(&[9, 1, 2, 3]), Some(10));
        assert_eq!(predict(&[9, 9, 2, 3]), Some(20));
        assert_eq!(predict(&[9, 9, 9, 3]), None);
    }
}
