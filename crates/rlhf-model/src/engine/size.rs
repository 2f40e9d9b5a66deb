//! What a cache costs, and how a budget is divided among its three parts.

use rlhf_kernels::{Cache, PAGE};

use crate::arch::config::Config;
use crate::hardware::Hardware;

/// In bytes, over all layers.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheCost {
    /// For each token: in the layers that keep all, and in those with a window.
    token: u64,
    windowed_token: u64,
    /// The most pages that a sequence's window touches.
    window_pages: usize,
    /// For each sequence, in the recurrent layers.
    state: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct CacheSize {
    pub pages: usize,
    pub window_pages: usize,
    pub states: usize,
}

pub(super) fn pages_in_window(window: usize) -> usize {
    window.div_ceil(PAGE) + 1
}

impl CacheCost {
    pub(crate) fn of(config: &Config, hardware: Hardware) -> Self {
        let mut cost = Self::default();
        let keys = (config.heads.key_width() * hardware.precision.size_in_bytes()) as u64;
        for cache in &config.caches {
            match *cache {
                Cache::Pages => cost.token += 2 * keys,
                Cache::Latent => cost.token += keys,
                Cache::Window(window) => {
                    (cost.windowed_token, cost.window_pages) = (cost.windowed_token + 2 * keys, pages_in_window(window))
                }
                Cache::State([first, second]) => cost.state += ((first + second) * size_of::<f32>()) as u64,
            }
        }
        cost
    }

    /// For each token of sequences that fit the window. It is 0 if every layer is recurrent.
    pub fn token(self) -> u64 {
        self.token + self.windowed_token
    }

    /// For so many tokens, of so many sequences.
    pub fn bytes(self, tokens: usize, sequences: usize) -> u64 {
        let windowed = tokens.min(sequences.saturating_mul(self.window_pages * PAGE));
        let parts = [(tokens, self.token), (windowed, self.windowed_token), (sequences, self.state)];
        parts.iter().fold(0, |sum, &(count, each)| each.saturating_mul(count as u64).saturating_add(sum))
    }

    /// The most, up to `limit`, that a budget holds of so many sequences: a whole number of pages.
    pub fn most_tokens(self, budget: u64, sequences: usize, limit: usize) -> usize {
        PAGE * most(limit.div_ceil(PAGE), |pages| self.bytes(pages * PAGE, sequences) <= budget)
    }

    /// As much of what is wanted as fits the budget, which holds one sequence of the `longest` length.
    pub(crate) fn fit(self, budget: u64, longest: usize, [tokens, sequences]: [usize; 2]) -> CacheSize {
        let in_proportion = (sequences as f64 * budget as f64 / self.bytes(tokens, sequences) as f64) as usize;
        // Most responses end well before their limit, so sequences may have a third of the budget in any case.
        let each = Self { token: 0, ..self }.bytes(longest, 1).max(1);
        let wanted = sequences.min(in_proportion.max((budget / 3 / each) as usize));
        let sequences = most(wanted, |count| self.bytes(longest, count) <= budget).max(1);
        let pages = self.most_tokens(budget, sequences, tokens) / PAGE;
        CacheSize { pages, window_pages: pages.min(sequences.saturating_mul(self.window_pages)), states: sequences }
    }
}

/// The largest count up to `limit` that `fits`, or 0.
fn most(limit: usize, fits: impl Fn(usize) -> bool) -> usize {
    let bits = (0..usize::BITS).rev().map(|bit| 1 << bit);
    bits.fold(0, |count, bit| if count | bit <= limit && fits(count | bit) { count | bit } else { count })
}
