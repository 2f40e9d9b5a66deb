//! Builds batches in which each dataset has a share by its weight (`data.train_weights`). Each dataset is cycled
//! through at its own rate, independently of the run's epochs.

use std::ops::Range;

use anyhow::{Result, ensure};
use rand::seq::SliceRandom;
use rlhf_data::RandomStream;
use rlhf_model::stream;
use rlhf_settings::Data;

pub struct Mixture {
    components: Vec<Component>,
    batch_size: usize,
    /// `None` keeps the order of the files.
    shuffle_seed: Option<u64>,
    /// The number of batches that have been built.
    position: usize,
}

/// One dataset of the mixture.
struct Component {
    rows: Range<u32>,
    /// The fraction of each batch that this dataset should fill.
    share: f64,
    /// How many rows the dataset is behind its share, since a batch holds only whole rows.
    credit: f64,
    /// How many cycles through the dataset have begun.
    cycles: usize,
    /// The rows that are left in the current cycle, in reverse order.
    remaining: Vec<u32>,
}

impl Component {
    fn new(rows: Range<u32>, share: f64) -> Self {
        Self { rows, share, credit: 0.0, cycles: 0, remaining: Vec::new() }
    }
}

impl Mixture {
    /// `row_ranges` has the rows of each entry of `data.train_files`.
    pub fn new(row_ranges: Vec<Range<u32>>, data: &Data, shuffle_seed: Option<u64>) -> Result<Self> {
        let Data { train_files, train_weights, batch_size, .. } = data;
        ensure!(
            train_weights.len() == train_files.len(),
            "data.train_weights has {} weights, and data.train_files {} names; give one for each",
            train_weights.len(),
            train_files.len()
        );
        // The weights are divided by the largest first, so that their sum cannot overflow.
        let largest = train_weights.iter().copied().fold(0.0, f64::max);
        let total: f64 = train_weights.iter().map(|weight| weight / largest).sum();
        let mut components = Vec::new();
        for ((rows, name), weight) in row_ranges.into_iter().zip(train_files).zip(train_weights) {
            let share = weight / largest / total;
            let rows_per_batch = ((share * *batch_size as f64 - 1e-9).ceil() as usize).max(1);
            ensure!(
                rows.len() >= rows_per_batch,
                "{name} has {} usable rows, fewer than the {rows_per_batch} that it supplies to each batch; lower \
                 its weight (data.train_weights) or data.batch_size",
                rows.len()
            );
            components.push(Component::new(rows, share));
        }
        Ok(Self { components, batch_size: *batch_size, shuffle_seed, position: 0 })
    }

    /// Returns the batches at `positions`. The result does not depend on earlier calls.
    pub fn batches(&mut self, positions: Range<usize>) -> Vec<Vec<u32>> {
        if positions.start < self.position {
            self.position = 0;
            for component in &mut self.components {
                *component = Component::new(component.rows.clone(), component.share);
            }
        }
        while self.position < positions.start {
            self.next_batch();
        }
        positions.map(|_| self.next_batch()).collect()
    }

    fn next_batch(&mut self) -> Vec<u32> {
        // Each slot of the batch goes to the dataset with the most credit, so that the mini-batches are mixed too.
        let components = &mut self.components;
        let mut slot_counts = vec![0; components.len()];
        let mut slot_owners = Vec::new();
        for _ in 0..self.batch_size {
            for component in components.iter_mut() {
                component.credit += component.share;
            }
            // The order is reversed so that the first dataset wins a tie.
            let candidates =
                (0..components.len()).rev().filter(|&index| slot_counts[index] < components[index].rows.len());
            let owner = candidates.max_by(|&a, &b| components[a].credit.total_cmp(&components[b].credit)).unwrap_or(0);
            components[owner].credit -= 1.0;
            slot_counts[owner] += 1;
            slot_owners.push(owner);
        }
        // If a cycle has too few rows left, they are skipped, so that no batch has the same row twice.
        for (index, component) in components.iter_mut().enumerate() {
            if component.remaining.len() < slot_counts[index] {
                component.remaining = component.rows.clone().rev().collect();
                if let Some(seed) = self.shuffle_seed {
                    component.remaining.shuffle(&mut stream(RandomStream::Mixture.key(
                        seed,
                        component.cycles,
                        index,
                        0,
                    )));
                }
                component.cycles += 1;
            }
        }
        self.position += 1;
        slot_owners.into_iter().filter_map(|owner| components[owner].remaining.pop()).collect()
    }
}
