//! Attention over a packed batch, with Ulysses sequence parallelism.
//!
//! Outside attention, each rank holds an equal, contiguous range of the tokens. Here an all-to-all gives each rank all
//! the tokens and some of the heads, and a second one reverses that. On one rank, nothing is exchanged.

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_dist::ProcessGroup;
use rlhf_kernels::{AttentionOutput, BlockSelection, Heads, Indices, Kernels, Qkv, Segments};

use crate::layers::runtime::Runtime;
use crate::params::partition::kv_heads_of;
use crate::params::{Gradients, ParamId};

pub(crate) struct UlyssesAttention {
    /// The segments of the whole packed batch.
    pub segments: Segments,
    /// One for each shape of the model's attention layers.
    exchanges: Vec<Exchanges>,
}

/// How the heads of one shape are divided among the ranks.
struct Exchanges {
    /// The numbers of query heads and of KV heads on all ranks together, and their size.
    shape: [usize; 3],
    /// This rank's query heads.
    query_heads: Range<usize>,
    /// The number of this rank's KV heads.
    key_heads: usize,
    queries: HeadExchange,
    /// Exchanges both the keys and the values.
    keys: HeadExchange,
}

/// Attention's input and result on this rank, `[all tokens, local heads × size]`.
pub(crate) struct UlyssesSaved {
    all_heads: Heads,
    input: Qkv,
    selection: Option<BlockSelection>,
    attended: AttentionOutput,
}

fn shape_of(heads: Heads) -> [usize; 3] {
    [heads.query, heads.key, heads.size]
}

impl Exchanges {
    fn new(all: Heads, group: ProcessGroup, tokens: usize) -> Self {
        let ranks = group.size();
        let queries_per_key = all.query / all.key;
        let queries_on = |rank: usize| all.query * rank / ranks..all.query * (rank + 1) / ranks;
        let query_heads: Vec<Vec<usize>> = (0..ranks).map(|rank| queries_on(rank).collect()).collect();
        let key_heads: Vec<Vec<usize>> =
            (0..ranks).map(|rank| kv_heads_of(queries_on(rank), queries_per_key)).collect();
        Self {
            shape: shape_of(all),
            query_heads: queries_on(group.rank()),
            key_heads: key_heads[group.rank()].len(),
            queries: HeadExchange::new(group, &query_heads, all.query, all.size, tokens),
            keys: HeadExchange::new(group, &key_heads, all.key, all.size, tokens),
        }
    }

    fn local_heads(&self, all: Heads) -> Heads {
        Heads { query: self.query_heads.len(), key: self.key_heads, ..all }
    }

    /// Returns this rank's part of `x [all query heads]`.
    fn local_part(&self, x: Tensor) -> Result<Tensor> {
        Ok(x.narrow(0, self.query_heads.start, self.query_heads.len())?)
    }
}

impl UlyssesAttention {
    /// `shapes` has the heads of all ranks, and `tokens` is the number of tokens on each rank.
    pub fn new(shapes: &[Heads], segments: Segments, group: ProcessGroup, tokens: usize) -> Self {
        Self { segments, exchanges: shapes.iter().map(|&heads| Exchanges::new(heads, group, tokens)).collect() }
    }

    fn exchanges(&self, all: Heads) -> Result<&Exchanges> {
        self.exchanges.iter().find(|exchanges| exchanges.shape == shape_of(all)).context("a layer has unknown heads")
    }

    /// Attends with one layer's heads and sinks, and only to the `selection` if there is one. The output is `[local
    /// tokens, all query heads × size]`.
    pub fn forward(
        &self,
        rt: Runtime,
        qkv: &Qkv,
        all_heads: Heads,
        sinks: Option<ParamId>,
        selection: Option<BlockSelection>,
    ) -> Result<(Tensor, UlyssesSaved)> {
        let kernels = rt.kernels;
        let exchanges = self.exchanges(all_heads)?;
        let heads = exchanges.local_heads(all_heads);
        let input = Qkv {
            query: exchanges.queries.to_heads(kernels, &qkv.query)?,
            key: exchanges.keys.to_heads(kernels, &qkv.key)?,
            value: exchanges.keys.to_heads(kernels, &qkv.value)?,
        };
        let mut attended = match &selection {
            Some(selection) => kernels.attend_sparse(&input, heads, selection, &self.segments)?,
            None => kernels.attend(&input, heads, &self.segments)?,
        };
        if let Some(sinks) = sinks {
            attended = kernels.sink(attended, &exchanges.local_part(rt.tensor(sinks))?)?;
        }
        self.count_flops(rt, heads, selection.as_ref(), 2);
        let output = exchanges.queries.to_tokens(kernels, &attended.output)?;
        Ok((output, UlyssesSaved { all_heads, input, selection, attended }))
    }

    pub fn backward(
        &self,
        rt: Runtime,
        grads: &Gradients,
        saved: &UlyssesSaved,
        d_output: &Tensor,
        sinks: Option<ParamId>,
    ) -> Result<Qkv> {
        let UlyssesSaved { all_heads, input, selection, attended } = saved;
        let kernels = rt.kernels;
        let exchanges = self.exchanges(*all_heads)?;
        let heads = exchanges.local_heads(*all_heads);
        let d_output = exchanges.queries.to_heads(kernels, d_output)?;
        if let Some(sinks) = sinks
            && let Some(d_sinks) = grads.get(sinks)
        {
            let sinks = exchanges.local_part(rt.tensor(sinks))?;
            kernels.sink_backward(&d_output, attended, &sinks, &exchanges.local_part(d_sinks)?)?;
        }
        let d = match selection {
            Some(selection) => {
                kernels.attend_sparse_backward(&d_output, input, attended, heads, selection, &self.segments)?
            }
            None => kernels.attend_backward(&d_output, input, attended, heads, &self.segments)?,
        };
        self.count_flops(rt, heads, selection.as_ref(), 4);
        let key = exchanges.keys.to_tokens(kernels, &d.key)?;
        let value = exchanges.keys.to_tokens(kernels, &d.value)?;
        let query = exchanges.queries.to_tokens(kernels, &d.query)?;
        Ok(Qkv { query, key, value })
    }

    fn count_flops(&self, rt: Runtime, heads: Heads, selection: Option<&BlockSelection>, gemms: usize) {
        // A sparse layer reads as many keys as a sliding window of its budget would.
        let budget = selection.map(|selection| selection.sparsity.blocks * selection.sparsity.block_size);
        let pairs = self.segments.pairs(Heads { window: budget.or(heads.window), ..heads });
        rt.flops.add_attention((gemms * 2 * pairs * heads.query_width()) as u64);
    }
}

/// An all-to-all in which each row is one head of one token. The messages are padded to the same length.
struct HeadExchange {
    group: ProcessGroup,
    tokens: usize,
    /// For each row of the outgoing messages, its index in `[local tokens × all heads]`.
    sent: Indices,
    /// The rows of the incoming messages that are not padding.
    unpadded: Indices,
    all_heads: usize,
    head_size: usize,
}

impl HeadExchange {
    /// `heads` lists the heads of each rank. A KV head may go to several ranks.
    fn new(group: ProcessGroup, heads: &[Vec<usize>], all_heads: usize, head_size: usize, tokens: usize) -> Self {
        let local_heads = heads[group.rank()].len();
        let message_rows = tokens * heads.iter().map(Vec::len).max().unwrap_or(0);
        let mut sent = Vec::new();
        let mut unpadded = Vec::new();
        if group.size() > 1 {
            for (rank, heads) in heads.iter().enumerate() {
                let start = rank * message_rows;
                for token in 0..tokens {
                    sent.extend(heads.iter().map(|head| token * all_heads + head));
                }
                sent.resize(start + message_rows, 0);
                unpadded.extend(start..start + tokens * local_heads);
            }
        }
        Self {
            group,
            tokens,
            sent: sent.into_iter().collect(),
            unpadded: unpadded.into_iter().collect(),
            all_heads,
            head_size,
        }
    }

    /// Exchanges `[local tokens, all heads × size]` for `[all tokens, local heads × size]`.
    fn to_heads(&self, kernels: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        if self.group.size() == 1 {
            return Ok(x.clone());
        }
        let sent = kernels.gather(&x.reshape(((), self.head_size))?, &self.sent)?;
        let received = self.group.all_to_all(&sent)?.wait()?.reshape(sent.shape())?;
        Ok(kernels.gather(&received, &self.unpadded)?.reshape((self.group.size() * self.tokens, ()))?)
    }

    /// Reverses [`to_heads`](Self::to_heads). It sums the copies of a head, and so is also the backward pass. Padding
    /// adds zeros.
    fn to_tokens(&self, kernels: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        if self.group.size() == 1 {
            return Ok(x.clone());
        }
        let zeros = |rows: usize| Tensor::zeros((rows, self.head_size), x.dtype(), x.device());
        let sent = zeros(self.sent.len())?;
        let sums = zeros(self.tokens * self.all_heads)?;
        kernels.scatter(&sent, &self.unpadded, &x.reshape(((), self.head_size))?)?;
        let received = self.group.all_to_all(&sent)?.wait()?.reshape(sent.shape())?;
        kernels.scatter_add(&sums, &self.sent, &received)?;
        Ok(sums.reshape((self.tokens, ()))?)
    }
}
