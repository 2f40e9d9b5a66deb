//! Batches in which each data set has a share by its weight. Each set is gone through at its own pace, whatever the
//! epochs.

use std::ops::Range;

use anyhow::{Result, ensure};
use rand::seq::SliceRandom;
use rlhf_data::Draws;
use rlhf_model::stream;
use rlhf_settings::Data;

pub struct Mixture {
    sets: Vec<Set>,
    batch_size: usize,
    /// `None` keeps the files' order.
    seed: Option<u64>,
    /// The batches that have been drawn.
    position: usize,
}

#[derive(Default)]
struct Set {
    rows: Range<u32>,
    share: f64,
    /// The rows that it is owed, since a batch holds whole ones.
    credit: f64,
    passes: usize,
    /// Of this pass, the next last.
    left: Vec<u32>,
}

impl Mixture {
    pub fn new(sets: Vec<Range<u32>>, data: &Data, seed: Option<u64>) -> Result<Self> {
        let Data { train_files, train_weights, batch_size, .. } = data;
        ensure!(
            train_weights.len() == train_files.len(),
            "data.train_weights has {} weights, and data.train_files {} names; give one for each",
            train_weights.len(),
            train_files.len()
        );
        // By way of the largest, so that their sum is finite.
        let largest = train_weights.iter().copied().fold(0.0, f64::max);
        let total: f64 = train_weights.iter().map(|weight| weight / largest).sum();
        let set = |((rows, name), weight): ((Range<u32>, &String), &f64)| {
            let share = weight / largest / total;
            let needed = ((share * *batch_size as f64 - 1e-9).ceil() as usize).max(1);
            ensure!(
                rows.len() >= needed,
                "{name} has {} usable rows, fewer than its {needed} of a batch; lower its weight (data.train_weights) \
                 or data.batch_size",
                rows.len()
            );
            Ok(Set { rows, share, ..Set::default() })
        };
        let sets = sets.into_iter().zip(train_files).zip(train_weights).map(set).collect::<Result<_>>()?;
        Ok(Self { sets, batch_size: *batch_size, seed, position: 0 })
    }

    /// Those at these positions, whatever was asked for before.
    pub fn batches(&mut self, positions: Range<usize>) -> Vec<Vec<u32>> {
        if positions.start < self.position {
            self.position = 0;
            self.sets
                .iter_mut()
                .for_each(|set| *set = Set { rows: set.rows.clone(), share: set.share, ..Set::default() });
        }
        let skipped = positions.start - self.position;
        (self.position..positions.end).map(|_| self.draw()).skip(skipped).collect()
    }

    fn draw(&mut self) -> Vec<u32> {
        // Each place goes to the set that is owed most, so that the mini-batches are mixed too.
        let mut counts = vec![0; self.sets.len()];
        let mut owners = Vec::new();
        for _ in 0..self.batch_size {
            self.sets.iter_mut().for_each(|set| set.credit += set.share);
            let open = (0..self.sets.len()).rev().filter(|&at| counts[at] < self.sets[at].rows.len());
            let owner = open.max_by(|&a, &b| self.sets[a].credit.total_cmp(&self.sets[b].credit)).unwrap_or(0);
            self.sets[owner].credit -= 1.0;
            counts[owner] += 1;
            owners.push(owner);
        }
        // What is left of a pass is dropped, as of an epoch, so that no batch has a row twice.
        for (number, (set, count)) in self.sets.iter_mut().zip(counts).enumerate() {
            if set.left.len() < count {
                set.left = set.rows.clone().rev().collect();
                if let Some(seed) = self.seed {
                    set.left.shuffle(&mut stream(Draws::Mixture.key(seed, set.passes, number, 0)));
                }
                set.passes += 1;
            }
        }
        self.position += 1;
        owners.into_iter().filter_map(|owner| self.sets[owner].left.pop()).collect()
    }
}
