//! Prefers prompts that are sometimes solved (Foster et al. 2025, arXiv:2502.12272).
//!
//! A group's gradient vanishes if all or none of its episodes pass. Part of each batch is therefore sampled from the
//! rows seen so far, in proportion to p (1 − p), where p is the fraction of the row's latest group that passed. The
//! rest follows the data's order, which finds new such rows. Unlike the paper, this samples no extra episodes to
//! measure p.

use std::collections::BTreeMap;

use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use rlhf_core::{Curriculum, Group, Param, Params, Plugin, Result, Selection};

use crate::take_number;

pub struct PassRate {
    fraction: f64,
    threshold: f64,
    /// The pass rate of each row for which it is neither 0 nor 1.
    rates: BTreeMap<u64, f64>,
    /// The batch and the row of the last group that was added to `rates`. It matters only within a batch, so it is not
    /// saved.
    last_added: Option<(u64, u64)>,
}

impl Plugin for PassRate {
    const NAME: &str = "pass_rate";
    const ABOUT: &str = "Prefers prompts that are sometimes solved";
    const PARAMS: &[Param] = &[
        Param::new("fraction", "0.5", "the most of a batch that is chosen by pass rate"),
        Param::new("threshold", "0.5", "an episode passes if its score is above this"),
    ];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self {
            fraction: params.number("fraction", "from 0 to 1", |value| (0.0..=1.0).contains(&value))?,
            threshold: params.number("threshold", "a number", |_| true)?,
            rates: BTreeMap::new(),
            last_added: None,
        })
    }

    fn save(&self) -> Vec<u8> {
        self.rates.iter().flat_map(|(&row, rate)| [row, rate.to_bits()]).flat_map(u64::to_le_bytes).collect()
    }

    fn load(&mut self, mut state: &[u8]) -> Result<()> {
        while !state.is_empty() {
            self.rates.insert(take_number(&mut state)?, f64::from_bits(take_number(&mut state)?));
        }
        Ok(())
    }
}

impl Curriculum for PassRate {
    fn select(&mut self, selection: &Selection, rows: &mut [u64]) -> Result<()> {
        // A run that branches off may have fewer rows than the one that it came from.
        let exists = |row: u64| selection.row_count == 0 || row < selection.row_count;
        let mut candidates = self.rates.clone();
        for row in &*rows {
            candidates.remove(row);
        }
        let candidates = Vec::from_iter(candidates.into_iter().filter(|&(row, _)| exists(row)));
        let count = (self.fraction * rows.len() as f64).round() as usize;
        let mut rng = ChaCha8Rng::seed_from_u64(selection.seed);
        let chosen = candidates
            .choose_multiple_weighted(&mut rng, count.min(candidates.len()), |(_, rate)| rate * (1.0 - rate))?;
        for (slot, &(row, _)) in rows.iter_mut().rev().zip(chosen) {
            *slot = row;
        }
        Ok(())
    }

    fn record(&mut self, group: &Group) -> Result<()> {
        let passed = group.scores.iter().filter(|&&score| score > self.threshold).count();
        if (1..group.scores.len()).contains(&passed) {
            self.rates.insert(group.row, passed as f64 / group.scores.len() as f64);
            self.last_added = Some((group.batch, group.row));
        } else if self.last_added != Some((group.batch, group.row)) {
            // With roles, a row has several consecutive groups, and stays if any of them had mixed results.
            self.rates.remove(&group.row);
        }
        Ok(())
    }
}
