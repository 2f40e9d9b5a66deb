//! Attention proper, over a pack. With Ulysses sequence parallelism, ranks hold equal runs of the tokens everywhere but
//! here, where an all-to-all gives each of them all the tokens and some of the heads. On one rank it does nothing.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_dist::Group;
use rlhf_kernels::{Attended, Heads, Indices, Kernels, Qkv, Segments};

use crate::layers::runtime::Runtime;
use crate::params::parts::keys_of;
use crate::params::{Gradients, Id};

pub(crate) struct Ulysses {
    /// Of the whole pack.
    segments: Segments,
    /// This rank's.
    heads: Heads,
    first_query: usize,
    queries: AllToAll,
    /// Also of the values.
    keys: AllToAll,
}

/// Attention's input and result, `[all tokens, own heads × size]`.
pub(crate) struct ByHeads(Heads, Qkv, Attended);

impl Ulysses {
    /// Among ranks with so many `tokens` each.
    pub fn new(all: Heads, segments: Segments, group: Group, tokens: usize) -> Self {
        let ranks = group.size();
        let sharing = all.query / all.key;
        let queries = |rank: usize| all.query * rank / ranks..all.query * (rank + 1) / ranks;
        let of_queries: Vec<Vec<usize>> = (0..ranks).map(|rank| queries(rank).collect()).collect();
        let of_keys: Vec<Vec<usize>> = (0..ranks).map(|rank| keys_of(queries(rank), sharing)).collect();
        let heads = Heads { query: of_queries[group.rank()].len(), key: of_keys[group.rank()].len(), ..all };
        let first_query = queries(group.rank()).start;
        let queries = AllToAll::new(group, &of_queries, [all.query, all.size], tokens);
        Self {
            segments,
            heads,
            first_query,
            queries,
            keys: AllToAll::new(group, &of_keys, [all.key, all.size], tokens),
        }
    }

    /// With one layer's heads and sinks. The output is `[own tokens, all query heads × size]`.
    pub fn forward(
        &self,
        rt: Runtime,
        Qkv { query, key, value }: &Qkv,
        all: Heads,
        sinks: Option<Id>,
    ) -> Result<(Tensor, ByHeads)> {
        let Self { segments, queries, keys, .. } = self;
        let kernels = rt.kernels;
        let heads = Heads { query: self.heads.query, key: self.heads.key, ..all };
        let query = queries.to_heads(kernels, query)?;
        let input = Qkv { query, key: keys.to_heads(kernels, key)?, value: keys.to_heads(kernels, value)? };
        let mut attended = kernels.attend(&input, heads, segments)?;
        if let Some(sinks) = sinks {
            attended = kernels.sink(attended, &self.own(rt.tensor(sinks))?)?;
        }
        self.count_products(rt, heads, 2);
        Ok((queries.to_tokens(kernels, &attended.output)?, ByHeads(heads, input, attended)))
    }

    pub fn backward(
        &self,
        rt: Runtime,
        sums: &Gradients,
        ByHeads(heads, input, attended): &ByHeads,
        d_output: &Tensor,
        sinks: Option<Id>,
    ) -> Result<Qkv> {
        let Self { segments, queries, keys, .. } = self;
        let kernels = rt.kernels;
        let d_output = queries.to_heads(kernels, d_output)?;
        if let Some((sinks, d_sinks)) = sinks.and_then(|sinks| Some((rt.tensor(sinks), sums.get(sinks)?))) {
            kernels.sink_backward(&d_output, attended, &self.own(sinks)?, &self.own(d_sinks)?)?;
        }
        let d = kernels.attend_backward(&d_output, input, attended, *heads, segments)?;
        self.count_products(rt, *heads, 4);
        let key = keys.to_tokens(kernels, &d.key)?;
        let value = keys.to_tokens(kernels, &d.value)?;
        Ok(Qkv { query: queries.to_tokens(kernels, &d.query)?, key, value })
    }

    /// This rank's part of `[all query heads]`.
    fn own(&self, of_heads: Tensor) -> Result<Tensor> {
        Ok(of_heads.narrow(0, self.first_query, self.heads.query)?)
    }

    fn count_products(&self, rt: Runtime, heads: Heads, products: usize) {
        rt.flops.add_attention((products * 2 * self.segments.pairs(heads) * heads.query_width()) as u64);
    }
}

/// An all-to-all of *rows*, each of which is one head of one token. Messages are padded to one length.
struct AllToAll {
    group: Group,
    tokens: usize,
    /// For each row of the messages that leave, its place among this rank's tokens' heads.
    sent: Indices,
    /// The rows of the messages that arrive, without their padding.
    real: Indices,
    all_heads: usize,
    head_size: usize,
}

impl AllToAll {
    /// `heads` are each rank's. One may go to several.
    fn new(group: Group, heads: &[Vec<usize>], [all_heads, head_size]: [usize; 2], tokens: usize) -> Self {
        let others = if group.size() > 1 { heads } else { &[] };
        let own = heads[group.rank()].len();
        let message = tokens * heads.iter().map(Vec::len).max().unwrap_or(0);
        let rows = |heads: &Vec<usize>| {
            let real = (0..tokens).flat_map(|token| heads.iter().map(move |head| token * all_heads + head));
            real.chain(std::iter::repeat(0)).take(message).collect::<Vec<_>>()
        };
        let real = (0..others.len()).flat_map(|rank| rank * message..rank * message + tokens * own).collect();
        Self { group, tokens, sent: others.iter().flat_map(rows).collect(), real, all_heads, head_size }
    }

    /// From `[own tokens, all heads × size]` to `[all tokens, own heads × size]`.
    fn to_heads(&self, kernels: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        if self.group.size() == 1 {
            return Ok(x.clone());
        }
        let sent = kernels.gather(&x.reshape(((), self.head_size))?, &self.sent)?;
        let received = self.group.all_to_all(&sent)?.wait()?.reshape(sent.shape())?;
        Ok(kernels.gather(&received, &self.real)?.reshape((self.group.size() * self.tokens, ()))?)
    }

    /// The way back, which adds up the copies of a head, and so is also the backward pass. Padding adds zeros.
    fn to_tokens(&self, kernels: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        if self.group.size() == 1 {
            return Ok(x.clone());
        }
        let zeros = |rows: usize| Tensor::zeros((rows, self.head_size), x.dtype(), x.device());
        let sent = zeros(self.sent.len())?;
        let sums = zeros(self.tokens * self.all_heads)?;
        kernels.scatter(&sent, &self.real, &x.reshape(((), self.head_size))?)?;
        kernels.scatter_add(&sums, &self.sent, &self.group.all_to_all(&sent)?.wait()?.reshape(sent.shape())?)?;
        Ok(sums.reshape((self.tokens, ()))?)
    }
}
