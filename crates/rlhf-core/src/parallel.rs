//! Parallelism strategies. A plugin only chooses the layout; the host allocates the memory and runs the collectives.
//!
//! These structs will gain fields. To build one in a test, start from `Default::default()` and assign the fields.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Plugin, Result, abi};

/// A parallelism strategy, which divides the model or the batch among ranks. The host calls a run's strategies in
/// order, and each edits the result of the one before.
pub trait Parallel: Plugin {
    /// Edits the parallel layout. The host calls it once on every rank, before it loads any weights, and the result
    /// must be the same on all ranks.
    fn plan(&mut self, _cluster: &Cluster, _plan: &mut Plan) -> Result<()> {
        Ok(())
    }

    /// Edits the assignment of sequences to workers. `owners` is `[sequences]`, and each element must be less than
    /// [`Work::workers`].
    fn balance(&mut self, _work: &Work, _owners: &mut [u32]) -> Result<()> {
        Ok(())
    }
}

/// The ranks of the run, and the shape of the actor model.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Cluster<'a> {
    /// The world size.
    pub ranks: usize,
    /// How many consecutive ranks share a node. It divides `ranks`.
    pub ranks_per_node: usize,
    /// The number of attention heads.
    pub query_heads: usize,
    /// The number of KV heads.
    pub key_heads: usize,
    /// The memory of the rank that has the least.
    pub memory_bytes: u64,
    /// The size of each transformer block's weights, in the compute precision. The last element covers the weights
    /// outside the blocks: the embeddings, the final norm and the output head.
    pub block_bytes: &'a [u64],
    /// The number of experts in each MoE layer, or 0 for a dense model.
    pub experts: usize,
}

/// The ZeRO stage. Each stage also shards what the earlier ones do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Sharded {
    /// Every rank holds a full replica.
    Nothing,
    /// The optimizer state is sharded (ZeRO-1).
    Optimizer,
    /// The gradients are sharded too (ZeRO-2).
    Gradients,
    /// The weights are sharded too, including those of frozen models (ZeRO-3).
    Parameters,
}

/// The parallel layout. The default is plain data parallelism.
///
/// A group consists of consecutive ranks, and each group size must divide the world size.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// What is sharded within each group of `shard_ranks` ranks.
    pub sharded: Sharded,
    /// The FSDP group size: how many ranks share one sharded copy of the model.
    pub shard_ranks: usize,
    /// The sequence-parallel (Ulysses) group size: how many ranks split each micro-batch's tokens. The group counts as
    /// one worker in [`Work`]. The size must be at most the number of attention heads.
    pub sequence_ranks: usize,
    /// Whether to all-gather the next block's weights while the current block is computed.
    pub prefetch: bool,
    /// Whether to all-gather the whole model once for a rollout, instead of each block for each generated token.
    pub gather_for_sampling: bool,
    /// The tensor-parallel group size: how many ranks partition each weight matrix, and see the same tokens. If
    /// anything is sharded, it must divide `shard_ranks`. When it is above 1, `sequence_ranks` and `expert_ranks` count
    /// tensor-parallel groups instead of single ranks.
    pub tensor_ranks: usize,
    /// The expert-parallel group size: how many ranks divide each layer's experts.
    pub expert_ranks: usize,
    /// Whether to round gradients to bfloat16 before they are sent to other ranks.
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
    /// Converts the C struct. Returns `None` if its sharding stage is unknown to this version.
    pub fn from_raw(raw: &abi::Plan) -> Option<Self> {
        let stages = [Sharded::Nothing, Sharded::Optimizer, Sharded::Gradients, Sharded::Parameters];
        Some(Self {
            sharded: *stages.get(raw.sharded as usize)?,
            shard_ranks: raw.shard_ranks,
            sequence_ranks: raw.sequence_ranks,
            prefetch: raw.prefetch != 0,
            gather_for_sampling: raw.gather_for_sampling != 0,
            // A host older than ABI 1.3 lacks these two fields, so they read as 0.
            tensor_ranks: raw.tensor_ranks.max(1),
            expert_ranks: raw.expert_ranks.max(1),
            bfloat16_gradients: raw.bfloat16_gradients != 0,
        })
    }

    /// Sets the fields of the ABI's struct that this version knows.
    pub fn write_to(&self, raw: &mut abi::Plan) {
        raw.sharded = self.sharded as u32;
        raw.shard_ranks = self.shard_ranks;
        raw.sequence_ranks = self.sequence_ranks;
        raw.prefetch = self.prefetch.into();
        raw.gather_for_sampling = self.gather_for_sampling.into();
        raw.tensor_ranks = self.tensor_ranks;
        raw.expert_ranks = self.expert_ranks;
        // Any nonzero value means true, and an existing one is left unchanged.
        raw.bfloat16_gradients = if self.bfloat16_gradients { raw.bfloat16_gradients.max(1) } else { 0 };
    }
}

/// Sequences to assign to data-parallel workers. They are a mini-batch to train on, a batch to score, or prompts to
/// generate responses for.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Work<'a> {
    /// The number of workers, which is at least 1. A worker may be left without sequences.
    pub workers: usize,
    /// The maximum number of tokens in a worker's micro-batch.
    pub token_budget: usize,
    /// `[sequences]`: each sequence's prompt id. A worker computes a prompt once for all its sequences with that id.
    pub prompts: &'a [u32],
    /// `[sequences]`: each prompt's length in tokens.
    pub prompt_lengths: &'a [usize],
    /// `[sequences]`: each response's length in tokens. For generation, it is the maximum total length of all the
    /// responses to the prompt.
    pub response_lengths: &'a [usize],
}

impl Work<'_> {
    /// Returns the indices of the sequences that share each prompt.
    pub fn groups(&self) -> Vec<Vec<usize>> {
        let mut groups = BTreeMap::<u32, Vec<usize>>::new();
        for (sequence, &prompt) in self.prompts.iter().enumerate() {
            groups.entry(prompt).or_default().push(sequence);
        }
        groups.into_values().collect()
    }

    /// Returns the number of tokens that one worker computes for these sequences, counting each prompt once.
    pub fn tokens(&self, sequences: &[usize]) -> usize {
        let mut seen_prompts = BTreeSet::new();
        let mut tokens = 0;
        for &sequence in sequences {
            if seen_prompts.insert(self.prompts[sequence]) {
                tokens += self.prompt_lengths[sequence];
            }
            tokens += self.response_lengths[sequence];
        }
        tokens
    }
}
