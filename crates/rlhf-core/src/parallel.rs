//! Parallelism strategies. A plugin owns the plan, and the host owns memory and collectives.
//!
//! These structs will gain fields, so to build one in a test start from `Default::default()` and assign.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Plugin, Result, abi};

/// Decides how ranks share a run. A run's strategies are called in turn, each on what those before it gave.
pub trait Parallel: Plugin {
    /// Refines the plan. Called once, before any weights are loaded, on every rank, where it must give the same.
    fn plan(&mut self, _cluster: &Cluster, _plan: &mut Plan) -> Result<()> {
        Ok(())
    }

    /// Changes which worker gets each sequence. `owners` is `[sequences]`, each below [`Work::workers`].
    fn balance(&mut self, _work: &Work, _owners: &mut [u32]) -> Result<()> {
        Ok(())
    }
}

/// The ranks, and the actor that they will hold.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Cluster<'a> {
    /// In all.
    pub ranks: usize,
    /// Consecutive ranks on one host. It divides `ranks`.
    pub ranks_per_node: usize,
    /// Of attention.
    pub query_heads: usize,
    /// Of attention.
    pub key_heads: usize,
    /// Of the rank that has least.
    pub memory_bytes: u64,
    /// The weights of each block in the compute precision, and last of all the rest: embeddings, final norm and head.
    pub block_bytes: &'a [u64],
    /// In each layer that has any; 0 in a dense model.
    pub experts: usize,
}

/// What is divided among ranks. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Sharded {
    /// Every rank holds everything.
    Nothing,
    /// AdamW's moments.
    Optimizer,
    /// The gradients too.
    Gradients,
    /// The weights too, of frozen models as well.
    Parameters,
}

/// How ranks are grouped, and what each holds. The default is plain data parallelism.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// What is divided among each `shard_ranks` ranks.
    pub sharded: Sharded,
    /// Consecutive ranks that share one copy. It divides the ranks.
    pub shard_ranks: usize,
    /// Consecutive ranks that divide each pass's tokens, and are one *worker*. It divides the ranks, and is at most the
    /// query heads.
    pub sequence_ranks: usize,
    /// Gather the next block's weights while computing this one.
    pub prefetch: bool,
    /// Gather all the weights once to sample, in place of each block for each token.
    pub gather_for_sampling: bool,
    /// Consecutive ranks that split each matrix, and see the same tokens. It divides the ranks, and `shard_ranks` if
    /// anything is sharded. Above 1, `sequence_ranks` and `expert_ranks` count such groups, not ranks.
    pub tensor_ranks: usize,
    /// Consecutive ranks that each hold some of a layer's experts. It divides the ranks.
    pub expert_ranks: usize,
    /// Round gradients to bfloat16 on their way to other ranks.
    pub bfloat16_gradients: bool,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            sharded: Sharded::Nothing,
            shard_ranks: 1,
            sequence_ranks: 1,
            prefetch: false,
            gather_for_sampling: false,
            tensor_ranks: 1,
            expert_ranks: 1,
            bfloat16_gradients: false,
        }
    }
}

impl Plan {
    /// From the ABI's spelling; `None` if that shards something unknown to this version.
    pub fn from_raw(raw: &abi::Plan) -> Option<Self> {
        let stages = [Sharded::Nothing, Sharded::Optimizer, Sharded::Gradients, Sharded::Parameters];
        Some(Self {
            sharded: *stages.get(raw.sharded as usize)?,
            shard_ranks: raw.shard_ranks,
            sequence_ranks: raw.sequence_ranks,
            prefetch: raw.prefetch != 0,
            gather_for_sampling: raw.gather_for_sampling != 0,
            // A host from before 1.3 has neither.
            tensor_ranks: raw.tensor_ranks.max(1),
            expert_ranks: raw.expert_ranks.max(1),
            bfloat16_gradients: raw.bfloat16_gradients != 0,
        })
    }

    /// Sets the fields of the ABI's struct that this version knows.
    pub fn write_to(&self, raw: &mut abi::Plan) {
        (raw.sharded, raw.shard_ranks, raw.sequence_ranks) =
            (self.sharded as u32, self.shard_ranks, self.sequence_ranks);
        (raw.prefetch, raw.gather_for_sampling) = (self.prefetch.into(), self.gather_for_sampling.into());
        (raw.tensor_ranks, raw.expert_ranks) = (self.tensor_ranks, self.expert_ranks);
        // Any value but 0 means yes, and stays as it came.
        raw.bfloat16_gradients = if self.bfloat16_gradients { raw.bfloat16_gradients.max(1) } else { 0 };
    }
}

/// Sequences to be shared out: a mini-batch, a batch to score, or prompts to answer.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Work<'a> {
    /// At least 1. A worker may get no sequence.
    pub workers: usize,
    /// The most tokens in one of a worker's passes.
    pub token_budget: usize,
    /// `[sequences]`: the same number for those with one prompt, which a worker computes once.
    pub prompts: &'a [u32],
    /// `[sequences]`
    pub prompt_lengths: &'a [usize],
    /// `[sequences]`; for a prompt to answer, the most tokens of all its responses.
    pub response_lengths: &'a [usize],
}

impl Work<'_> {
    /// The sequences of each prompt.
    pub fn groups(&self) -> Vec<Vec<usize>> {
        let mut groups = BTreeMap::<u32, Vec<usize>>::new();
        self.prompts
            .iter()
            .enumerate()
            .for_each(|(sequence, &prompt)| groups.entry(prompt).or_default().push(sequence));
        groups.into_values().collect()
    }

    /// The tokens that one worker computes for these sequences.
    pub fn tokens(&self, sequences: &[usize]) -> usize {
        let mut seen = BTreeSet::new();
        let prompt = |&at: &usize| if seen.insert(self.prompts[at]) { self.prompt_lengths[at] } else { 0 };
        sequences.iter().map(prompt).chain(sequences.iter().map(|&at| self.response_lengths[at])).sum()
    }
}
