//! One rank's slice of a pack. With Ulysses sequence parallelism, ranks hold equal runs of the tokens everywhere but in
//! attention, where an all-to-all gives each of them all the tokens and some of the heads. Alone, it is the whole pack.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_dist::Group;
use rlhf_kernels::{Attended, Heads, Indices, Qkv, Segment, Segments};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::model::Model;
use crate::params::Params;
use crate::pass::pack::Pack;

pub(crate) struct Slice {
    group: Group,
    /// `[rows]`
    pub tokens: Indices,
    /// `[rows]`
    pub positions: Indices,
    /// Of the whole pack.
    segments: Segments,
    /// This rank's, and who gets which query heads and key heads.
    heads: Heads,
    deals: [Deal; 2],
    /// `[own outputs]`, as in the pack. There is at least one, since no kernel takes an empty tensor.
    pub predictors: Indices,
    pub targets: Vec<u32>,
    /// Which of the pack's outputs they are.
    outputs: Vec<usize>,
}

/// Attention's input and result by heads, and its output by tokens.
pub(crate) struct Attention {
    input: Qkv,
    attended: Attended,
    pub output: Tensor,
}

impl Slice {
    pub fn new(model: &Model, pack: &Pack, group: Group) -> Self {
        let length = pack.tokens.len().div_ceil(group.size());
        let rows = group.rank() * length..(group.rank() + 1) * length;
        let own = |values: &[u32]| rows.clone().map(|row| values.get(row).copied().unwrap_or(0)).collect();
        let padding =
            (pack.tokens.len()..length * group.size()).map(|row| Segment { rows: row..row + 1, context: Vec::new() });
        let outputs: Vec<usize> =
            (0..pack.targets.len()).filter(|&at| rows.contains(&(pack.predictors[at] as usize))).collect();
        let (predictors, targets): (Vec<u32>, _) = match &outputs[..] {
            [] => (vec![0], vec![0]),
            _ => outputs.iter().map(|&at| (pack.predictors[at] - rows.start as u32, pack.targets[at])).unzip(),
        };
        let segments = pack.segments.iter().cloned().chain(padding).collect();
        let (heads, deals) = deal(model.config.heads, group, length);
        Self {
            group,
            tokens: own(&pack.tokens),
            positions: own(&pack.positions),
            segments,
            heads,
            deals,
            predictors: predictors.into_iter().collect(),
            targets,
            outputs,
        }
    }

    /// From a result for each own output to one for each of the pack's.
    pub fn join<T: Serialize + DeserializeOwned>(&self, own: Vec<T>) -> Result<Vec<T>> {
        let own: Vec<(usize, T)> = self.outputs.iter().copied().zip(own).collect();
        let mut all: Vec<(usize, T)> = self.group.exchange(own)?.into_iter().flatten().collect();
        all.sort_by_key(|(output, _)| *output);
        Ok(all.into_iter().map(|(_, result)| result).collect())
    }

    /// From a derivative for each of the pack's outputs to one for each own.
    pub fn select(&self, all: &[f32]) -> Vec<f32> {
        (0..self.targets.len()).map(|own| self.outputs.get(own).map_or(0.0, |&at| all[at])).collect()
    }

    pub fn attend(&self, model: &Model, Qkv { query, key, value }: &Qkv) -> Result<Attention> {
        let [queries, keys] = &self.deals;
        let (query, key, value) =
            (queries.to_heads(model, query)?, keys.to_heads(model, key)?, keys.to_heads(model, value)?);
        let input = Qkv { query, key, value };
        let attended = model.kernels().attend(&input, self.heads, &self.segments)?;
        self.count_products(model, 2);
        Ok(Attention { output: queries.to_tokens(model, &attended.output)?, input, attended })
    }

    pub fn attend_backward(&self, model: &Model, saved: &Attention, d_output: &Tensor) -> Result<Qkv> {
        let [queries, keys] = &self.deals;
        let d_output = queries.to_heads(model, d_output)?;
        let d =
            model.kernels().attend_backward(&d_output, &saved.input, &saved.attended, self.heads, &self.segments)?;
        self.count_products(model, 4);
        let (key, value) = (keys.to_tokens(model, &d.key)?, keys.to_tokens(model, &d.value)?);
        Ok(Qkv { query: queries.to_tokens(model, &d.query)?, key, value })
    }

    fn count_products(&self, model: &Model, products: usize) {
        model.flops.add_attention((products * 2 * self.segments.pairs() * self.heads.query_width()) as u64);
    }
}

/// This rank's heads, and the deals of the query heads and the key heads, among ranks with so many tokens each.
fn deal(all: Heads, group: Group, tokens: usize) -> (Heads, [Deal; 2]) {
    let (ranks, sharing) = (group.size(), all.query / all.key);
    let queries = |rank: usize| all.query * rank / ranks..all.query * (rank + 1) / ranks;
    let keys = |queries: Range<usize>| {
        let mut keys: Vec<usize> = queries.map(|query| query / sharing).collect();
        // The kernel needs each key head to serve as many queries. Where they would not, each query gets a copy.
        let runs: Vec<usize> = keys.chunk_by(usize::eq).map(<[usize]>::len).collect();
        if runs.iter().all(|&run| run == runs[0]) {
            keys.dedup();
        }
        keys
    };
    let of_queries: Vec<Vec<usize>> = (0..ranks).map(|rank| queries(rank).collect()).collect();
    let of_keys: Vec<Vec<usize>> = (0..ranks).map(|rank| keys(queries(rank))).collect();
    let own = Heads { query: of_queries[group.rank()].len(), key: of_keys[group.rank()].len(), size: all.size };
    (own, [(of_queries, all.query), (of_keys, all.key)].map(|(heads, total)| Deal::new(group, &heads, total, tokens)))
}

/// An all-to-all of *rows*, each of which is one head of one token. Messages are padded to one length.
struct Deal {
    group: Group,
    tokens: usize,
    /// For each row of the messages that leave, its place among this rank's tokens' heads.
    sent: Indices,
    /// The rows of the messages that arrive, without their padding.
    real: Indices,
    all_heads: usize,
}

impl Deal {
    /// `heads` are each rank's. One may go to several.
    fn new(group: Group, heads: &[Vec<usize>], all_heads: usize, tokens: usize) -> Self {
        let (others, own) = (if group.size() > 1 { heads } else { &[] }, heads[group.rank()].len());
        let message = tokens * heads.iter().map(Vec::len).max().unwrap_or(0);
        let rows = |heads: &Vec<usize>| {
            let real = (0..tokens).flat_map(|token| heads.iter().map(move |head| token * all_heads + head));
            real.chain(std::iter::repeat(0)).take(message).collect::<Vec<_>>()
        };
        let real = (0..others.len()).flat_map(|rank| rank * message..rank * message + tokens * own).collect();
        Self { group, tokens, sent: others.iter().flat_map(rows).collect(), real, all_heads }
    }

    /// From `[own tokens, all heads × size]` to `[all tokens, own heads × size]`.
    fn to_heads(&self, Model { params: Params { kernels, .. }, config, .. }: &Model, x: &Tensor) -> Result<Tensor> {
        if self.group.size() == 1 {
            return Ok(x.clone());
        }
        let sent = kernels.gather(&x.reshape(((), config.heads.size))?, &self.sent)?;
        let received = self.group.all_to_all(&sent)?.wait()?.reshape(sent.shape())?;
        Ok(kernels.gather(&received, &self.real)?.reshape((self.group.size() * self.tokens, ()))?)
    }

    /// The way back, which adds up the copies of a head, and so is also the backward pass. Padding adds zeros.
    fn to_tokens(&self, Model { params: Params { kernels, .. }, config, .. }: &Model, x: &Tensor) -> Result<Tensor> {
        if self.group.size() == 1 {
            return Ok(x.clone());
        }
        let zeros = |rows: usize| Tensor::zeros((rows, config.heads.size), x.dtype(), x.device());
        let (sent, sums) = (zeros(self.sent.len())?, zeros(self.tokens * self.all_heads)?);
        kernels.scatter(&sent, &self.real, &x.reshape(((), config.heads.size))?)?;
        kernels.scatter_add(&sums, &self.sent, &self.group.all_to_all(&sent)?.wait()?.reshape(sent.shape())?)?;
        Ok(sums.reshape((self.tokens, ()))?)
    }
}
