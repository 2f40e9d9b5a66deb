//! Decides which rows each batch holds. A batch depends only on its position, so a checkpoint stores nothing else.

use anyhow::{Context, Result, bail, ensure};
use rand::seq::SliceRandom;
use rlhf_data::RandomStream;
use rlhf_model::stream;
use rlhf_settings::{Objective, Settings};

use crate::dataset::Dataset;
use crate::mixture::Mixture;

pub struct BatchOrder {
    row_count: usize,
    /// Whether a generator makes the rows. They are then taken in order, in one epoch that has no end.
    is_endless: bool,
    /// The rows of each group, if batches are filled with whole groups of stored trajectories.
    groups: Option<Vec<Vec<u32>>>,
    /// This builds the batches if the datasets have weights.
    mixture: Option<Mixture>,
    batch_size: usize,
    /// `None` keeps the order of the files.
    shuffle_seed: Option<u64>,
    /// Whether an epoch ends with a smaller batch of the remaining rows.
    keeps_remainder: bool,
    epochs: usize,
    /// The planned number of steps: one for each batch, up to `trainer.steps`. With dynamic sampling a step may use
    /// several batches, so the run may end sooner.
    pub steps: usize,
    /// The number of batches that have been taken.
    pub position: usize,
    cached_epoch: Epoch,
}

#[derive(Default)]
struct Epoch {
    number: usize,
    /// The position of the epoch's first batch in the run.
    first_position: usize,
    batches: Vec<Vec<u32>>,
}

impl BatchOrder {
    /// With `whole_groups`, the stored trajectories of one group always go into the same batch.
    pub fn new(data: &Dataset, whole_groups: bool, settings: &Settings) -> Result<Self> {
        let batch_size = settings.data.batch_size;
        let is_mixed = !settings.data.train_weights.is_empty();
        let is_endless = data.is_endless();
        let mut row_count = data.count();
        if is_endless {
            let steps = settings.trainer.steps;
            let steps = steps.with_context(|| format!("the rows of {} have no end; set trainer.steps", data.name))?;
            ensure!(
                !whole_groups,
                "{} makes stored responses, which cannot be put into groups; make prompts",
                data.name
            );
            row_count = steps.saturating_mul(batch_size);
        }
        // verl's PPO drops an epoch's last incomplete batch, and TRL's other trainers keep it.
        let keeps_remainder = settings.objective != Objective::Ppo && !is_mixed;
        ensure!(
            row_count >= batch_size || keeps_remainder,
            "{} has {row_count} usable rows, fewer than one batch of {batch_size}; lower data.batch_size \
             (data.train_batch_size)",
            data.name
        );
        let groups = whole_groups.then(|| data.groups());
        for group in groups.iter().flatten() {
            if let Some(&excess_row) = group.get(batch_size) {
                let row = data.rows([excess_row as usize]).next().context("a row is missing")??;
                bail!("{}: its group has more rows than a batch of {batch_size}; raise data.batch_size", row.origin);
            }
        }
        ensure!(
            settings.trainer.epochs.is_some() || settings.trainer.steps.is_some(),
            "the run has no end; set trainer.epochs or trainer.steps"
        );
        ensure!(
            !(is_mixed && whole_groups),
            "data.train_weights mixes single rows, and this run takes stored rows in whole groups; leave it out, and \
             mix the prompts before `rlhf rollout`"
        );

        let shuffle_seed = settings.data.shuffle.then_some(settings.seed);
        let mixture =
            if is_mixed { Some(Mixture::new(data.rows_by_entry(), &settings.data, shuffle_seed)?) } else { None };
        let epochs = settings.trainer.epochs.unwrap_or(usize::MAX);
        let max_steps = settings.trainer.steps.unwrap_or(usize::MAX);
        let mut order = Self {
            row_count,
            is_endless,
            groups,
            mixture,
            batch_size,
            shuffle_seed,
            keeps_remainder,
            epochs,
            steps: 0,
            position: 0,
            cached_epoch: Epoch::default(),
        };
        if !is_endless {
            order.cached_epoch.batches = order.epoch_batches(0);
        }
        // With whole groups the number of batches differs between epochs, so they have to be counted.
        order.steps = if whole_groups {
            (0..epochs).flat_map(|epoch| order.epoch_batches(epoch)).take(max_steps).count()
        } else {
            order.steps_per_epoch().saturating_mul(epochs).min(max_steps)
        };
        Ok(order)
    }

    /// Returns the number of batches in an epoch. With whole groups, an epoch may have a few more.
    pub fn steps_per_epoch(&self) -> usize {
        if self.keeps_remainder { self.row_count.div_ceil(self.batch_size) } else { self.row_count / self.batch_size }
    }

    /// Takes the next batch, and returns its epoch and rows. Returns `None` after the last epoch.
    pub(crate) fn next_batch(&mut self) -> Option<(usize, Vec<usize>)> {
        let batch = self.batch_at(self.position)?;
        self.position += 1;
        Some(batch)
    }

    /// Whether every batch of the last epoch has been taken.
    pub fn is_exhausted(&mut self) -> bool {
        self.batch_at(self.position).is_none()
    }

    fn batch_at(&mut self, position: usize) -> Option<(usize, Vec<usize>)> {
        let (epoch, rows) = self.peek(position);
        (epoch < self.epochs).then_some((epoch, rows))
    }

    /// Returns the epoch and rows of the batch at any position, even one past the last epoch.
    pub fn peek(&mut self, position: usize) -> (usize, Vec<usize>) {
        if self.is_endless {
            return (0, (position * self.batch_size..(position + 1) * self.batch_size).collect());
        }
        if position < self.cached_epoch.first_position {
            self.cached_epoch = Epoch { number: 0, first_position: 0, batches: self.epoch_batches(0) };
        }
        loop {
            let epoch = &self.cached_epoch;
            if let Some(rows) = epoch.batches.get(position - epoch.first_position) {
                return (epoch.number, rows.iter().map(|&row| row as usize).collect());
            }
            let number = epoch.number + 1;
            let first_position = epoch.first_position + epoch.batches.len();
            self.cached_epoch = Epoch { number, first_position, batches: self.epoch_batches(number) };
        }
    }

    /// Whether a run is finished once it has taken `steps` steps and `position` batches.
    pub fn is_over(&mut self, steps: usize, position: usize) -> bool {
        steps >= self.steps || self.batch_at(position).is_none()
    }

    /// Shuffles the rows or groups for one epoch, and packs them into batches. A batch ends when the next would not
    /// fit.
    fn epoch_batches(&mut self, epoch: usize) -> Vec<Vec<u32>> {
        if let Some(mixture) = &mut self.mixture {
            let batch_count = self.row_count / self.batch_size;
            return mixture.batches(epoch * batch_count..(epoch + 1) * batch_count);
        }
        let unit_count = self.groups.as_ref().map_or(self.row_count, Vec::len);
        let mut units: Vec<u32> = (0..unit_count as u32).collect();
        if let Some(seed) = self.shuffle_seed {
            units.shuffle(&mut stream(RandomStream::DataOrder.key(seed, epoch, 0, 0)));
        }
        let mut batches = Vec::new();
        let mut batch = Vec::new();
        for unit in &units {
            let rows = match &self.groups {
                Some(groups) => &groups[*unit as usize],
                None => std::slice::from_ref(unit),
            };
            if batch.len() + rows.len() > self.batch_size {
                batches.push(std::mem::take(&mut batch));
            }
            batch.extend(rows);
        }
        if batch.len() == self.batch_size || self.keeps_remainder {
            batches.push(batch);
        }
        batches
    }
}
