//! Which rows each step trains on.

use anyhow::{Result, ensure};
use rand::seq::SliceRandom;
use rlhf_model::stream;

use crate::Draws;
use crate::dataset::Example;
use crate::settings::Settings;

pub struct Order {
    /// Rows that go into a batch together: single rows, or whole groups.
    units: Vec<Vec<usize>>,
    batch_size: usize,
    /// `None` keeps the files' order.
    seed: Option<u64>,
    epochs: usize,
    pub steps: usize,
}

impl Order {
    pub fn new(examples: &[Example], whole_groups: bool, settings: &Settings) -> Result<Self> {
        let (batch_size, rows) = (settings.data.batch_size, examples.len());
        ensure!(
            rows >= batch_size,
            "{} has {rows} usable rows, fewer than one batch of {batch_size}; lower data.batch_size (data.train_batch_size)",
            settings.data.train_files.join(", ")
        );
        let mut units = vec![Vec::new(); rows];
        for example in examples {
            let unit = &mut units[if whole_groups { example.group } else { example.index }];
            unit.push(example.index);
            ensure!(
                unit.len() <= batch_size,
                "{}: its group has more rows than a batch of {batch_size}; raise data.batch_size",
                example.row.origin
            );
        }
        units.retain(|unit| !unit.is_empty());

        let seed = settings.data.shuffle.then_some(settings.seed);
        let mut order = Self { units, batch_size, seed, epochs: settings.trainer.epochs, steps: 0 };
        let cap = settings.trainer.steps.unwrap_or(usize::MAX);
        // Only with whole groups can the count of batches differ between epochs.
        order.steps =
            if whole_groups { order.all().take(cap).count() } else { (rows / batch_size * order.epochs).min(cap) };
        Ok(order)
    }

    /// Each step's epoch and rows.
    pub fn batches(&self) -> impl Iterator<Item = (usize, Vec<usize>)> {
        self.all().take(self.steps)
    }

    fn all(&self) -> impl Iterator<Item = (usize, Vec<usize>)> {
        (0..self.epochs).flat_map(|epoch| self.epoch(epoch).into_iter().map(move |batch| (epoch, batch)))
    }

    /// A batch closes when the next unit would not fit. What is left at the end, short of a batch, is dropped.
    fn epoch(&self, epoch: usize) -> Vec<Vec<usize>> {
        let mut units: Vec<&Vec<usize>> = self.units.iter().collect();
        if let Some(seed) = self.seed {
            units.shuffle(&mut stream(Draws::DataOrder.key(seed, epoch, 0, 0)));
        }
        let (mut batches, mut open) = (Vec::new(), Vec::new());
        for unit in units {
            if open.len() + unit.len() > self.batch_size {
                batches.push(std::mem::take(&mut open));
            }
            open.extend(unit);
        }
        batches.extend((open.len() == self.batch_size).then_some(open));
        batches
    }
}
