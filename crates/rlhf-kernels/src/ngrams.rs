//! Hashed n-gram embeddings. Each *head* hashes the n-gram that ends at a token to a row of its own part of one table.

use candle_core::Result;

use crate::{Indices, require};

/// The largest number of tokens in an n-gram. It must match `MAX_NGRAM` in `ngrams.cuh`.
pub const MAX_NGRAM: usize = 5;

/// The hash functions of one table. The first heads hash bigrams, the next as many hash trigrams, and so on.
pub struct NgramHash {
    /// One for each token of the longest n-gram, the nearest first.
    multipliers: Vec<u64>,
    /// The first row of each head, and then the end of the last head's rows.
    pub(crate) head_starts: Indices,
    /// An n-gram does not reach back past this token, which also stands in for the missing ones.
    pub(crate) end_token: u32,
}

impl NgramHash {
    pub fn new(multipliers: Vec<u64>, head_sizes: &[usize], end_token: u32) -> Result<Self> {
        require!((2..=MAX_NGRAM).contains(&multipliers.len()) && !head_sizes.contains(&0));
        require!(!head_sizes.is_empty() && head_sizes.len().is_multiple_of(multipliers.len() - 1));
        let mut head_starts = vec![0];
        for size in head_sizes {
            head_starts.push(head_starts[head_starts.len() - 1] + size);
        }
        require!(u32::try_from(head_starts[head_sizes.len()]).is_ok());
        Ok(Self { multipliers, head_starts: head_starts.into_iter().collect(), end_token })
    }

    pub fn multipliers(&self) -> &[u64] {
        &self.multipliers
    }

    pub fn heads(&self) -> usize {
        self.head_starts.len() - 1
    }

    /// Returns each head's row of the table for `token` at `position`. `previous` is as in
    /// [`DecodeRow`](crate::DecodeRow).
    pub fn rows(&self, token: u32, previous: [u32; MAX_NGRAM - 1], position: usize) -> impl Iterator<Item = u32> {
        let mut hashes = [0; MAX_NGRAM - 1];
        let mut hash = u64::from(token).wrapping_mul(self.multipliers[0]);
        let mut has_ended = false;
        for (back, &multiplier) in self.multipliers[1..].iter().enumerate() {
            has_ended |= back >= position || previous[back] == self.end_token;
            let earlier = if has_ended { self.end_token } else { previous[back] };
            hash ^= u64::from(earlier).wrapping_mul(multiplier);
            hashes[back] = hash;
        }
        let heads_per_length = self.heads() / (self.multipliers.len() - 1);
        self.head_starts
            .windows(2)
            .enumerate()
            .map(move |(head, ends)| ends[0] + (hashes[head / heads_per_length] % u64::from(ends[1] - ends[0])) as u32)
    }
}
