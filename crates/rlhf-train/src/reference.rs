//! The frozen model that a KL is measured against.

use std::collections::HashMap;

use anyhow::Result;
use rlhf_data::{Detail, Episode, stable_hash};
use rlhf_model::Model;

use crate::passes::{Sequences, Splitter};

/// Of the log-probabilities that are kept between epochs. Those of further rows are computed each time.
pub const CACHE_BYTES: usize = 64 << 20;
/// That an entry takes besides its numbers.
const ENTRY_BYTES: usize = 96;

pub struct ReferencePolicy {
    pub model: Model,
    /// For each sequence of a stored row that has been used. Neither the row nor the model changes between epochs.
    known: HashMap<(usize, u64), Vec<f32>>,
    known_bytes: usize,
}

impl ReferencePolicy {
    pub fn new(model: Model) -> Self {
        Self { model, known: HashMap::new(), known_bytes: 0 }
    }

    pub fn log_probs(&mut self, episodes: &[Episode], splitter: &Splitter, temperature: f64) -> Result<Vec<Vec<f32>>> {
        let name = |it: &Episode| (it.example.index, stable_hash(it.example.prompt.iter().chain(&it.tokens).copied()));
        let known = |episode: &Episode| self.known.get(&name(episode)).cloned().unwrap_or_default();
        let mut column: Vec<Vec<f32>> = episodes.iter().map(known).collect();
        let wanted: Vec<usize> = (0..episodes.len()).filter(|&at| column[at].is_empty()).collect();
        for (at, stats) in splitter.describe(
            &self.model,
            (&Sequences::of(episodes), &wanted),
            (temperature, Detail::LogProbs),
            "reference",
        )? {
            column[at] = stats.log_probs;
            let bytes = self.known_bytes + ENTRY_BYTES + size_of_val(&column[at][..]);
            if episodes[at].example.stored.is_some() && bytes <= CACHE_BYTES {
                self.known_bytes = bytes;
                self.known.insert(name(&episodes[at]), column[at].clone());
            }
        }
        Ok(column)
    }
}
