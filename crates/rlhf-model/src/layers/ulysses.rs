//! Attention over a packed batch, with Ulysses sequence parallelism.
//!
//! Outside attention, each rank holds an equal, contiguous range of the tokens. Here an all-to-all gives each rank all
//! the tokens and some of the heads, and a second one reverses that. On one rank, nothing is exchanged.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_dist::ProcessGroup;
use rlhf_kernels::{AttentionOutput, Heads, Indices, Kernels, Qkv, Segments};

use crate::layers::runtime::Runtime;
use crate::params::partition::kv_heads_of;
use crate::params::{Gradients, ParamId};

pub(crate) struct UlyssesAttention {
    /// The segments of the whole packed batch.
    segments: Segments,
    /// This rank's heads.
    heads: Heads,
    /// The index of this rank's first query head.
    first_query: usize,
    queries: HeadExchange,
    /// Exchanges both the keys and the values.
    keys: HeadExchange,
}

/// Attention's input and result on this rank, `[all tokens, local heads × size]`.
pub(crate) struct UlyssesSaved {
    heads: Heads,
    input: Qkv,
    attended: AttentionOutput,
}

impl UlyssesAttention {
    /// `all` has the heads of all ranks, and `tokens` is the number of tokens on each rank.
    pub fn new(all: Heads, segments: Segments, group: ProcessGroup, tokens: usize) -> Self {
        let ranks = group.size();
        let queries_per_key = all.query / all.key;
        let queries_on = |rank: usize| all.query * rank / ranks..all.query * (rank + 1) / ranks;
        let query_heads: Vec<Vec<usize>> = (0..ranks).map(|rank| queries_on(rank).collect()).collect();
        let key_heads: Vec<Vec<usize>> =
            (0..ranks).map(|rank| kv_heads_of(queries_on(rank), queries_per_key)).collect();
        Self {
            segments,
            heads: Heads { query: query_heads[group.rank()].len(), key: key_heads[group.rank()].len(), ..all },
            first_query: queries_on(group.rank()).start,
            queries: HeadExchange::new(group, &query_heads, all.query, all.size, tokens),
            keys: HeadExchange::new(group, &key_heads, all.key, all.size, tokens),
        }
    }

    /// Attends with one layer's heads and sinks. The output is `[local tokens, all query heads × size]`.
    pub fn forward(
        &self,
        rt: Runtime,
        qkv: &Qkv,
        all: Heads,
        sinks: Option<ParamId>,
    ) -> Result<(Tensor, UlyssesSaved)> {
        let kernels = rt.kernels;
        let heads = Heads { query: self.heads.query, key: self.heads.key, ..all };
        let input = Qkv {
            query: self.queries.to_heads(kernels, &qkv.query)?,
            key: self.keys.to_heads(kernels, &qkv.key)?,
            value: self.keys.to_heads(kernels, &qkv.value)?,
        };
        let mut attended = kernels.attend(&input, heads, &self.segments)?;
        if let Some(sinks) = sinks {
            attended = kernels.sink(attended, &self.local_heads(rt.tensor(sinks))?)?;
        }
        self.count_flops(rt, heads, 2);
        let output = self.queries.to_tokens(kernels, &attended.output)?;
        Ok((output, UlyssesSaved { heads, input, attended }))
    }

    pub fn backward(
        &self,
        rt: Runtime,
        grads: &Gradients,
        saved: &UlyssesSaved,
        d_output: &Tensor,
        sinks: Option<ParamId>,
    ) -> Result<Qkv> {
        let UlyssesSaved { heads, input, attended } = saved;
        let kernels = rt.kernels;
        let d_output = self.queries.to_heads(kernels, d_output)?;
        if let Some(sinks) = sinks
            && let Some(d_sinks) = grads.get(sinks)
        {
            kernels.sink_backward(
                &d_output,
                attended,
                &self.local_heads(rt.tensor(sinks))?,
                &self.local_heads(d_sinks)?,
            )?;
        }
        let d = kernels.attend_backward(&d_output, input, attended, *heads, &self.segments)?;
        self.count_flops(rt, *heads, 4);
        let key = self.keys.to_tokens(kernels, &d.key)?;
        let value = self.keys.to_tokens(kernels, &d.value)?;
        let query = self.queries.to_tokens(kernels, &d.query)?;
        Ok(Qkv { query, key, value })
    }

    /// Returns this rank's part of `x [all query heads]`.
    fn local_heads(&self, x: Tensor) -> Result<Tensor> {
        Ok(x.narrow(0, self.first_query, self.heads.query)?)
    }

    fn count_flops(&self, rt: Runtime, heads: Heads, gemms: usize) {
        rt.flops.add_attention((gemms * 2 * self.segments.pairs(heads) * heads.query_width()) as u64);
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
