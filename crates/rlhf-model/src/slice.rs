//! One rank's slice of a pack. With Ulysses sequence parallelism, ranks hold equal runs of the tokens everywhere but in
//! attention, where an all-to-all gives each of them all the tokens and some of the heads. Alone, it is the whole pack.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_dist::Group;
use rlhf_kernels::{Attended, Heads, Qkv, Segment};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Model, Pack};

pub(crate) struct Slice {
    group: Group,
    /// `[rows]`
    pub tokens: Vec<u32>,
    /// `[rows]`
    pub positions: Vec<u32>,
    /// Of the whole pack.
    segments: Vec<Segment>,
    /// `[own outputs]`, as in the pack. There is at least one, since no kernel takes an empty tensor.
    pub predictors: Vec<u32>,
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
    pub fn new(pack: &Pack, group: Group) -> Self {
        let length = pack.tokens.len().div_ceil(group.size());
        let rows = group.rank() * length..(group.rank() + 1) * length;
        let own = |values: &[u32]| rows.clone().map(|row| values.get(row).copied().unwrap_or(0)).collect();
        let padding =
            (pack.tokens.len()..length * group.size()).map(|row| Segment { rows: row..row + 1, context: Vec::new() });
        let outputs: Vec<usize> =
            (0..pack.targets.len()).filter(|&at| rows.contains(&(pack.predictors[at] as usize))).collect();
        let (predictors, targets) = match &outputs[..] {
            [] => (vec![0], vec![0]),
            _ => outputs.iter().map(|&at| (pack.predictors[at] - rows.start as u32, pack.targets[at])).unzip(),
        };
        let segments = pack.segments.iter().cloned().chain(padding).collect();
        Self {
            group,
            tokens: own(&pack.tokens),
            positions: own(&pack.positions),
            segments,
            predictors,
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
        let (heads, [queries, keys]) = self.deal(model.config.heads);
        let input = Qkv { query: queries.to_heads(query)?, key: keys.to_heads(key)?, value: keys.to_heads(value)? };
        let attended = model.kernels.attend(&input, heads, &self.segments)?;
        Ok(Attention { output: queries.to_tokens(&attended.output)?, input, attended })
    }

    pub fn attend_backward(&self, model: &Model, saved: &Attention, d_output: &Tensor) -> Result<Qkv> {
        let (heads, [queries, keys]) = self.deal(model.config.heads);
        let d = model.kernels.attend_backward(
            &queries.to_heads(d_output)?,
            &saved.input,
            &saved.attended,
            heads,
            &self.segments,
        )?;
        Ok(Qkv { query: queries.to_tokens(&d.query)?, key: keys.to_tokens(&d.key)?, value: keys.to_tokens(&d.value)? })
    }

    /// This rank's heads, and who gets which query heads and key heads.
    fn deal(&self, all: Heads) -> (Heads, [Deal; 2]) {
        let (group, ranks, sharing) = (self.group, self.group.size(), all.query / all.key);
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
        let deal = |total, of: &dyn Fn(usize) -> Vec<usize>| Deal {
            group,
            heads: (0..ranks).map(of).collect(),
            total,
            size: all.size,
        };
        let deals = [deal(all.query, &|rank| queries(rank).collect()), deal(all.key, &|rank| keys(queries(rank)))];
        let [query, key] = [0, 1].map(|at| deals[at].heads[group.rank()].len());
        (Heads { query, key, size: all.size }, deals)
    }
}

struct Deal {
    group: Group,
    /// For each rank. One head may go to several.
    heads: Vec<Vec<usize>>,
    total: usize,
    size: usize,
}

impl Deal {
    /// Floats that one rank sends another for so many tokens, padded to the same for all.
    fn block(&self, tokens: usize) -> usize {
        tokens * self.size * self.heads.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// Where each of a rank's heads starts in `[tokens, all heads × size]`, token by token.
    fn starts(&self, rank: usize, tokens: usize) -> impl Iterator<Item = usize> {
        (0..tokens)
            .flat_map(move |token| self.heads[rank].iter().map(move |head| (token * self.total + head) * self.size))
    }

    /// From `[own tokens, all heads × size]` to `[all tokens, own heads × size]`.
    fn to_heads(&self, x: &Tensor) -> Result<Tensor> {
        if self.group.size() == 1 {
            return Ok(x.clone());
        }
        let (tokens, ranks, values) = (x.dim(0)?, self.group.size(), x.flatten_all()?.to_vec1::<f32>()?);
        let (block, width) = (self.block(tokens), self.heads[self.group.rank()].len() * self.size);
        let mut sent = Vec::with_capacity(ranks * block);
        for rank in 0..ranks {
            self.starts(rank, tokens).for_each(|start| sent.extend(&values[start..start + self.size]));
            sent.resize((rank + 1) * block, 0.0);
        }
        let received = self.group.all_to_all(sent)?.wait()?;
        let rows: Vec<&[f32]> = received.chunks(block).map(|block| &block[..tokens * width]).collect();
        Ok(Tensor::from_vec(rows.concat(), (ranks * tokens, width), x.device())?)
    }

    /// The way back, which adds up the copies of a head, and so is also the backward pass.
    fn to_tokens(&self, x: &Tensor) -> Result<Tensor> {
        if self.group.size() == 1 {
            return Ok(x.clone());
        }
        let (tokens, values) = (x.dim(0)? / self.group.size(), x.flatten_all()?.to_vec1::<f32>()?);
        let (block, mut sent) = (self.block(tokens), Vec::new());
        for (rank, rows) in values.chunks(tokens * x.dim(1)?).enumerate() {
            sent.extend(rows);
            sent.resize((rank + 1) * block, 0.0);
        }
        let mut sums = vec![0.0; tokens * self.total * self.size];
        for (rank, block) in self.group.all_to_all(sent)?.wait()?.chunks(block).enumerate() {
            for (start, head) in self.starts(rank, tokens).zip(block.chunks(self.size)) {
                sums[start..].iter_mut().zip(head).for_each(|(sum, value)| *sum += value);
            }
        }
        Ok(Tensor::from_vec(sums, (tokens, self.total * self.size), x.device())?)
    }
}
