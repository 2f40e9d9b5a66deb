//! The frozen model that a KL is measured against.

use std::collections::HashMap;

use anyhow::Result;
use rlhf_data::Episode;
use rlhf_model::Model;

use crate::passes::{Column, Sequences, Splitter, log_probs};

pub struct ReferencePolicy {
    pub model: Model,
    /// For each stored row that has been used. Neither the row nor the model changes between epochs.
    known: HashMap<usize, Vec<f32>>,
}

impl ReferencePolicy {
    pub fn new(model: Model) -> Self {
        Self { model, known: HashMap::new() }
    }

    pub fn log_probs(&mut self, episodes: &[Episode], splitter: &Splitter, temperature: f64) -> Result<Column<f32>> {
        let known = |episode: &Episode| self.known.get(&episode.example.index).cloned().unwrap_or_default();
        let mut column: Column<f32> = episodes.iter().map(known).collect();
        let wanted: Vec<usize> = (0..episodes.len()).filter(|&at| column[at].is_empty()).collect();
        for (at, stats) in
            splitter.describe(&self.model, (&Sequences::of(episodes), &wanted), temperature, "reference")?
        {
            column[at] = log_probs(&stats);
            if episodes[at].example.stored.is_some() {
                self.known.insert(episodes[at].example.index, column[at].clone());
            }
        }
        Ok(column)
    }
}
