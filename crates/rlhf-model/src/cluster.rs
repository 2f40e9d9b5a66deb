//! The ranks of a job with their devices, and the assignment of sequences to data-parallel workers.
//!
//! Every rank holds the whole batch and runs the same step. Only the work of models and rewards is divided, and its
//! results are all-gathered. Advantages, guards and metrics therefore see the whole batch, and are identical on every
//! rank.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use rlhf_core::Work;
use rlhf_dist::ProcessGroup;
use rlhf_kernels::Kernels;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::hardware::Hardware;
use crate::model::ModelOptions;
use crate::ranks::Ranks;

/// The strategy's load balancer, which returns the index of a worker for each sequence.
pub type LoadBalancer = Box<dyn Fn(&Work) -> Result<Vec<u32>> + Send + Sync>;

pub struct Cluster {
    pub ranks: Ranks,
    pub kernels: Arc<dyn Kernels>,
    pub balance: LoadBalancer,
}

impl Cluster {
    pub fn hardware(&self) -> Hardware {
        Hardware::of(&*self.kernels)
    }

    /// Sets `options` to load a model on these ranks and their devices.
    pub fn place<'a>(&self, options: ModelOptions<'a>) -> ModelOptions<'a> {
        ModelOptions { ranks: self.ranks, kernels: self.kernels.clone(), ..options }
    }

    /// Returns the indices of the sequences that this rank should process. Each sequence is given as its prompt and the
    /// length of its response. `workers` is the data-parallel group that divides them.
    pub fn local_indices(
        &self,
        sequences: &[(&[u32], usize)],
        workers: ProcessGroup,
        token_budget: usize,
    ) -> Result<Vec<usize>> {
        if workers.size() == 1 || sequences.is_empty() {
            return Ok((0..sequences.len()).collect());
        }
        // One rank decides for all, so that even a faulty strategy cannot have a sequence trained twice or never.
        let owners = self
            .ranks
            .world
            .broadcast_from_leader(|| with_work(sequences, workers.size(), token_budget, &self.balance))?;
        Ok((0..sequences.len()).filter(|&index| owners[index] as usize == workers.rank()).collect())
    }

    /// All-gathers the results of every worker. The ranks of one worker must pass the same results.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, own: Vec<T>) -> Result<Vec<T>> {
        self.ranks.workers.all_gather_items(own)
    }
}

/// Calls `consume` with these prompts and response lengths in the form that a strategy plugin takes.
pub fn with_work<T>(
    sequences: &[(&[u32], usize)],
    workers: usize,
    token_budget: usize,
    consume: impl FnOnce(&Work) -> T,
) -> T {
    let mut prompt_ids = HashMap::new();
    let mut prompts = Vec::new();
    for (prompt, _) in sequences {
        let next = prompt_ids.len() as u32;
        prompts.push(*prompt_ids.entry(prompt).or_insert(next));
    }
    let (prompt_lengths, response_lengths): (Vec<_>, Vec<_>) =
        sequences.iter().map(|(prompt, length)| (prompt.len(), *length)).unzip();
    let mut work = Work::default();
    work.workers = workers;
    work.token_budget = token_budget;
    work.prompts = &prompts;
    work.prompt_lengths = &prompt_lengths;
    work.response_lengths = &response_lengths;
    consume(&work)
}
