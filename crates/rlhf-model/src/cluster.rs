//! The ranks of a job with their devices, and who takes which sequences.
//!
//! Every rank holds the whole batch and runs the same step. Only the work on models and rewards is shared out, and its
//! results are exchanged, so advantages, guards and metrics see everything and come out the same on all.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use rlhf_core::Work;
use rlhf_dist::Group;
use rlhf_kernels::Kernels;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::hardware::Hardware;
use crate::model::Options;
use crate::ranks::Ranks;

/// Gives each sequence of some work its worker.
pub type Balance = Box<dyn Fn(&Work) -> Result<Vec<u32>> + Send + Sync>;

pub struct Cluster {
    pub ranks: Ranks,
    pub kernels: Arc<dyn Kernels>,
    pub balance: Balance,
}

impl Cluster {
    pub fn hardware(&self) -> Hardware {
        Hardware::of(&*self.kernels)
    }

    /// The options for a model on these ranks and their devices.
    pub fn place<'a>(&self, options: Options<'a>) -> Options<'a> {
        Options { ranks: self.ranks, kernels: self.kernels.clone(), ..options }
    }

    /// Which of these prompts and response lengths are this rank's. `workers` has a rank of each that takes a share.
    pub fn own(&self, sequences: &[(&[u32], usize)], workers: Group, token_budget: usize) -> Result<Vec<usize>> {
        if workers.size() == 1 || sequences.is_empty() {
            return Ok((0..sequences.len()).collect());
        }
        // One rank's answer serves all, so that no strategy can have a sequence trained twice or never.
        let owners = self.ranks.world.lead(|| with_work(sequences, workers.size(), token_budget, &self.balance))?;
        Ok((0..sequences.len()).filter(|&at| owners[at] as usize == workers.rank()).collect())
    }

    /// What every worker found. A worker's ranks all found the same.
    pub fn pool<T: Serialize + DeserializeOwned>(&self, own: Vec<T>) -> Result<Vec<T>> {
        self.ranks.workers.pool(own)
    }
}

/// Lends these prompts and response lengths as a strategy takes them.
pub fn with_work<T>(
    sequences: &[(&[u32], usize)],
    workers: usize,
    token_budget: usize,
    take: impl FnOnce(&Work) -> T,
) -> T {
    let mut numbers = HashMap::new();
    let mut prompts = Vec::new();
    for (prompt, _) in sequences {
        let next = numbers.len() as u32;
        prompts.push(*numbers.entry(prompt).or_insert(next));
    }
    let (prompt_lengths, response_lengths): (Vec<_>, Vec<_>) =
        sequences.iter().map(|(prompt, length)| (prompt.len(), *length)).unzip();
    let mut work = Work::default();
    (work.workers, work.token_budget) = (workers, token_budget);
    (work.prompts, work.prompt_lengths, work.response_lengths) = (&prompts, &prompt_lengths, &response_lengths);
    take(&work)
}
