//! The memory that a KV cache needs, and how a budget is divided among its pages, window pages and recurrent states.

use rlhf_kernels::{CacheKind, Heads, PAGE_SIZE};

use crate::arch::config::ModelConfig;
use crate::hardware::Hardware;

/// The bytes that a model's cache needs, summed over its layers.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheCost {
    /// Bytes per token in the layers with full attention.
    token_bytes: u64,
    /// Bytes per token in the layers with a sliding window.
    window_token_bytes: u64,
    /// The largest number of pages that one sequence's window overlaps.
    window_pages: usize,
    /// Bytes per sequence in the recurrent layers.
    state_bytes: u64,
}

/// The number of entries in each of the cache's three pools.
#[derive(Clone, Copy)]
pub(crate) struct CacheSize {
    pub pages: usize,
    pub window_pages: usize,
    pub states: usize,
}

/// The largest number of pages that a sliding window of this many tokens overlaps.
pub(super) fn pages_in_window(window: usize) -> usize {
    window.div_ceil(PAGE_SIZE) + 1
}

impl CacheCost {
    pub(crate) fn of(config: &ModelConfig, hardware: Hardware) -> Self {
        let mut cost = Self::default();
        let key_bytes = |heads: Heads| (heads.key_width() * hardware.precision.size_in_bytes()) as u64;
        for cache in &config.caches {
            match *cache {
                CacheKind::Pages(heads @ Heads { window: Some(window), .. }) => {
                    cost.window_token_bytes += 2 * key_bytes(heads);
                    cost.window_pages = pages_in_window(window);
                }
                CacheKind::Pages(heads) => cost.token_bytes += 2 * key_bytes(heads),
                CacheKind::Keys(heads) => cost.token_bytes += key_bytes(heads),
                CacheKind::State([first, second]) => cost.state_bytes += ((first + second) * size_of::<f32>()) as u64,
            }
        }
        cost
    }

    /// The bytes per token of a sequence that is shorter than the sliding window. It is 0 if every layer is recurrent.
    pub fn bytes_per_token(self) -> u64 {
        self.token_bytes + self.window_token_bytes
    }

    /// The bytes that `sequences` sequences need, with `tokens` tokens among them.
    pub fn bytes(self, tokens: usize, sequences: usize) -> u64 {
        let window_tokens = tokens.min(sequences.saturating_mul(self.window_pages * PAGE_SIZE));
        let full = self.token_bytes.saturating_mul(tokens as u64);
        let windowed = self.window_token_bytes.saturating_mul(window_tokens as u64);
        let recurrent = self.state_bytes.saturating_mul(sequences as u64);
        full.saturating_add(windowed).saturating_add(recurrent)
    }

    /// The number of tokens that `budget` bytes hold for this many sequences. It is a whole number of pages, and at
    /// most the pages that `limit` tokens need.
    pub fn max_tokens(self, budget: u64, sequences: usize, limit: usize) -> usize {
        PAGE_SIZE
            * largest_that_fits(limit.div_ceil(PAGE_SIZE), |pages| self.bytes(pages * PAGE_SIZE, sequences) <= budget)
    }

    /// The largest cache within `budget`, up to the wanted numbers of tokens and sequences. The budget must hold one
    /// sequence of `longest` tokens.
    pub(crate) fn fit(self, budget: u64, longest: usize, tokens: usize, sequences: usize) -> CacheSize {
        let proportional = (sequences as f64 * budget as f64 / self.bytes(tokens, sequences) as f64) as usize;
        // Most responses end well before their limit, so the per-sequence pools may always use a third of the budget.
        let bytes_per_sequence = Self { token_bytes: 0, ..self }.bytes(longest, 1).max(1);
        let in_a_third = (budget / 3 / bytes_per_sequence) as usize;
        let max_sequences = sequences.min(proportional.max(in_a_third));
        let sequences = largest_that_fits(max_sequences, |count| self.bytes(longest, count) <= budget).max(1);
        let pages = self.max_tokens(budget, sequences, tokens) / PAGE_SIZE;
        CacheSize { pages, window_pages: pages.min(sequences.saturating_mul(self.window_pages)), states: sequences }
    }
}

/// Binary search for the largest count up to `limit` that `fits`. Returns 0 if none does.
fn largest_that_fits(limit: usize, fits: impl Fn(usize) -> bool) -> usize {
    let mut count = 0;
    for bit in (0..usize::BITS).rev() {
        let candidate = count | (1 << bit);
        if candidate <= limit && fits(candidate) {
            count = candidate;
        }
    }
    count
}
