//! One rank's slice of a pack: under sequence parallelism, an equal run of its tokens. Alone, it is the whole pack.

use std::ops::Range;

use anyhow::Result;
use rlhf_dist::Group;
use rlhf_kernels::{Heads, Indices, Segment};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::layers::{Outputs, Ulysses};
use crate::pass::pack::Pack;

pub(crate) struct Slice {
    group: Group,
    /// Of the pack; the last rank's may go past its end.
    pub rows: Range<usize>,
    /// `[rows]`
    pub tokens: Indices,
    /// `[rows]`
    pub positions: Indices,
    pub ulysses: Ulysses,
    /// `[own outputs]`, as in the pack. There is at least one, since no kernel takes an empty tensor.
    pub predictors: Indices,
    pub targets: Vec<u32>,
    /// Which of the pack's outputs they are.
    outputs: Vec<usize>,
    /// The same, as routers count them.
    pub counted: Outputs,
}

impl Slice {
    pub fn new(heads: Heads, pack: &Pack, group: Group) -> Self {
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
        let sequences = outputs.iter().map(|&at| pack.sequences[at]).collect();
        Self {
            group,
            counted: Outputs { sequences, rows: predictors.clone() },
            tokens: own(&pack.tokens),
            positions: own(&pack.positions),
            ulysses: Ulysses::new(heads, segments, group, length),
            predictors: predictors.into_iter().collect(),
            targets,
            outputs,
            rows,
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
}
