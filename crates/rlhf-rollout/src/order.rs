//! Which rows each batch holds. A batch depends on its position alone, so a position is all that a checkpoint keeps.

use anyhow::{Context, Result, bail, ensure};
use rand::seq::SliceRandom;
use rlhf_data::Draws;
use rlhf_model::stream;
use rlhf_settings::{Objective, Settings};

use crate::dataset::Dataset;
use crate::mixture::Mixture;

pub struct Order {
    rows: usize,
    /// If a batch is filled with whole groups.
    groups: Option<Vec<Vec<u32>>>,
    /// If the data sets have weights.
    mixture: Option<Mixture>,
    batch_size: usize,
    /// `None` keeps the files' order.
    seed: Option<u64>,
    /// Whether an epoch ends with a smaller batch of the rows that are left.
    keeps_remainder: bool,
    epochs: usize,
    /// One for each batch, up to `trainer.steps`. There are fewer if steps draw further batches to refill from.
    pub steps: usize,
    /// The batches that have been drawn.
    pub position: usize,
    current: Epoch,
}

#[derive(Default)]
struct Epoch {
    number: usize,
    first_position: usize,
    batches: Vec<Vec<u32>>,
}

impl Order {
    pub fn new(data: &Dataset, whole_groups: bool, settings: &Settings) -> Result<Self> {
        let batch_size = settings.data.batch_size;
        let rows = data.count();
        let is_mixed = !settings.data.train_weights.is_empty();
        // verl's PPO drops them, and TRL's other trainers do not.
        let keeps_remainder = settings.objective != Objective::Ppo && !is_mixed;
        ensure!(
            rows >= batch_size || keeps_remainder,
            "{} has {rows} usable rows, fewer than one batch of {batch_size}; lower data.batch_size \
             (data.train_batch_size)",
            settings.data.train_files.join(", ")
        );
        let groups = whole_groups.then(|| data.groups());
        if let Some(&beyond) = groups.iter().flatten().find_map(|group| group.get(batch_size)) {
            let origin = data.rows([beyond as usize]).next().context("a row is missing")??.origin;
            bail!("{origin}: its group has more rows than a batch of {batch_size}; raise data.batch_size");
        }

        let seed = settings.data.shuffle.then_some(settings.seed);
        ensure!(
            settings.trainer.epochs.or(settings.trainer.steps).is_some(),
            "the run has no end; set trainer.epochs or trainer.steps"
        );
        let epochs = settings.trainer.epochs.unwrap_or(usize::MAX);
        ensure!(
            !(is_mixed && whole_groups),
            "data.train_weights shares out rows, and this run takes stored rows in whole groups; leave it out, and \
             mix the prompts before `rlhf rollout`"
        );
        let mixture = is_mixed.then(|| Mixture::new(data.sets(), &settings.data, seed)).transpose()?;
        let mut order = Self {
            rows,
            groups,
            mixture,
            batch_size,
            seed,
            keeps_remainder,
            epochs,
            steps: 0,
            position: 0,
            current: Epoch::default(),
        };
        let cap = settings.trainer.steps.unwrap_or(usize::MAX);
        order.current.batches = order.epoch(0);
        // Only with whole groups can the count of batches differ between epochs.
        order.steps = if whole_groups {
            (0..epochs).flat_map(|epoch| order.epoch(epoch)).take(cap).count()
        } else {
            order.steps_per_epoch().saturating_mul(epochs).min(cap)
        };
        Ok(order)
    }

    /// With whole groups, an epoch may have a few more.
    pub fn steps_per_epoch(&self) -> usize {
        if self.keeps_remainder { self.rows.div_ceil(self.batch_size) } else { self.rows / self.batch_size }
    }

    /// The epoch and rows of the next batch; `None` past the last epoch.
    pub fn draw(&mut self) -> Option<(usize, Vec<usize>)> {
        self.batch(self.position).inspect(|_| self.position += 1)
    }

    pub fn has_run_out(&mut self) -> bool {
        self.batch(self.position).is_none()
    }

    fn batch(&mut self, position: usize) -> Option<(usize, Vec<usize>)> {
        Some(self.peek(position)).filter(|(epoch, _)| *epoch < self.epochs)
    }

    /// The epoch and rows of any batch, as if the run had no last epoch.
    pub fn peek(&mut self, position: usize) -> (usize, Vec<usize>) {
        if position < self.current.first_position {
            self.current = Epoch { batches: self.epoch(0), ..Epoch::default() };
        }
        loop {
            let Epoch { number, first_position, batches } = &self.current;
            if let Some(rows) = batches.get(position - first_position) {
                return (*number, rows.iter().map(|&row| row as usize).collect());
            }
            let number = number + 1;
            let first_position = first_position + batches.len();
            self.current = Epoch { number, first_position, batches: self.epoch(number) };
        }
    }

    /// Whether a run that has taken so many steps and batches is over.
    pub fn is_over(&mut self, steps: usize, position: usize) -> bool {
        steps >= self.steps || self.batch(position).is_none()
    }

    /// A batch closes when the next row or group would not fit.
    fn epoch(&mut self, epoch: usize) -> Vec<Vec<u32>> {
        if let Some(mixture) = &mut self.mixture {
            let count = self.rows / self.batch_size;
            return mixture.batches(epoch * count..(epoch + 1) * count);
        }
        let mut units: Vec<u32> = (0..self.groups.as_ref().map_or(self.rows, Vec::len) as u32).collect();
        if let Some(seed) = self.seed {
            units.shuffle(&mut stream(Draws::DataOrder.key(seed, epoch, 0, 0)));
        }
        let mut batches = Vec::new();
        let mut open = Vec::new();
        for unit in &units {
            let rows = self.groups.as_ref().map_or(std::slice::from_ref(unit), |groups| &groups[*unit as usize]);
            if open.len() + rows.len() > self.batch_size {
                batches.push(std::mem::take(&mut open));
            }
            open.extend(rows);
        }
        batches.extend((open.len() == self.batch_size || self.keeps_remainder).then_some(open));
        batches
    }
}
