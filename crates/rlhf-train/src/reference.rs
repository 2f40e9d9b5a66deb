//! The frozen model that a KL is measured against.

use std::collections::HashMap;

use anyhow::Result;
use rlhf_data::{Detail, Episode, stable_hash};
use rlhf_model::Model;

use crate::passes::{Sequences, Splitter};

pub struct ReferencePolicy {
    pub model: Model,
    /// For each sequence of a stored row that has been used. Neither the row nor the model changes between epochs.
    known: HashMap<(usize, u64), Vec<f32>>,
}

impl ReferencePolicy {
    pub fn new(model: Model) -> Self {
        Self { model, known: HashMap::new() }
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
            if episodes[at].example.stored.is_some() {
                self.known.insert(name(&episodes[at]), column[at].clone());
            }
        }
        Ok(column)
    }
}
