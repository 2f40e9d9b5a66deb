//! Where a parameter lies among the ranks. A rank takes its experts' rows, then its slice of those, and last its shard.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_core::Sharded;
use rlhf_dist::Group;
use rlhf_kernels::to_host;

use crate::params::parts::Parts;
use crate::params::shard::{Sharding, assemble};
use crate::ranks::Ranks;

/// What a layer declares of a parameter.
#[derive(Clone, Debug)]
pub(crate) struct Split {
    /// Of the first axis, among the ranks that spread experts.
    pub experts: Option<Parts>,
    /// Among those that split each matrix.
    pub axis: usize,
    pub parts: Parts,
    /// Whether each of those finds the whole gradient. Otherwise the gradient of a part is the sum of its holders'.
    pub is_repeated: bool,
}

impl Split {
    /// That of this rank's slice.
    pub fn shape(&self, whole: &[usize]) -> Vec<usize> {
        let mut shape = whole.to_vec();
        shape[0] = self.experts.as_ref().map_or(shape[0], Parts::own_length);
        shape[self.axis] = self.parts.own_length();
        shape
    }
}

#[derive(Clone)]
pub(crate) struct Place {
    pub whole: Vec<usize>,
    /// Of this rank's slice.
    pub shape: Vec<usize>,
    pub split: Split,
    pub sharding: Sharding,
    tensor: Group,
    experts: Group,
}

/// Elements that are consecutive both in what a rank holds and in the whole tensor.
pub(crate) struct Run {
    pub held: Range<usize>,
    pub start_in_whole: usize,
}

impl Place {
    pub fn new(whole: Vec<usize>, split: Split, ranks: &Ranks) -> Self {
        let sharding = if split.experts.is_some() { ranks.of_experts } else { ranks.dense };
        Self { shape: split.shape(&whole), whole, split, sharding, tensor: ranks.tensor, experts: ranks.experts }
    }

    /// What this rank holds of a whole tensor that is `what`.
    pub fn part(&self, what: Sharded, whole: Tensor) -> Result<Tensor> {
        let Split { experts, axis, parts, .. } = &self.split;
        let rows = experts.iter().try_fold(whole, |whole, experts| experts.take(whole, 0))?;
        self.sharding.part(what, parts.take(rows, *axis)?)
    }

    /// The whole weight on the host, from what each rank holds of it.
    pub fn gather(&self, held: &Tensor) -> Result<Tensor> {
        let Split { experts, axis, parts, .. } = &self.split;
        let mut held = to_host(held)?;
        if self.sharding.divides(Sharded::Parameters) {
            held = assemble(self.sharding.shards.all_gather(&held)?, &self.shape)?;
        }
        let rows = gather(self.tensor, parts, *axis, held)?;
        experts.iter().try_fold(rows, |rows, experts| gather(self.experts, experts, 0, rows))
    }

    /// The elements that this rank owns, of what it holds of a tensor that is `what`. Its replicas own the same.
    pub fn owned_runs(&self, what: Sharded) -> Vec<Run> {
        self.runs(what, self.split.parts.owned())
    }

    /// All that it holds but a shard's padding.
    pub fn held_runs(&self, what: Sharded) -> Vec<Run> {
        self.runs(what, self.split.parts.held())
    }

    pub fn held_shape(&self, what: Sharded) -> Vec<usize> {
        if self.sharding.divides(what) { vec![self.sharding.shard_length(&self.shape)] } else { self.shape.clone() }
    }

    /// Of some parts, each with where it starts in the slice.
    fn runs(&self, what: Sharded, chosen: Vec<(usize, Range<usize>)>) -> Vec<Run> {
        let Split { experts, axis, parts, .. } = &self.split;
        let [outer, inner] = [&self.shape[..*axis], &self.shape[axis + 1..]].map(|it| it.iter().product::<usize>());
        let first = experts.as_ref().map_or(0, Parts::start) * self.whole[1..].iter().product::<usize>();
        let held = match self.sharding.shard_length(&self.shape) {
            length if self.sharding.divides(what) => {
                self.sharding.shards.rank() * length..(self.sharding.shards.rank() + 1) * length
            }
            _ => 0..usize::MAX,
        };
        let mut runs = Vec::<Run>::new();
        for (row, (at, part)) in (0..outer).flat_map(|row| chosen.iter().map(move |part| (row, part))) {
            let in_slice = (row * self.shape[*axis] + at) * inner;
            let start = in_slice.max(held.start);
            let end = (in_slice + part.len() * inner).min(held.end);
            let start_in_whole = first + (row * parts.length + part.start) * inner + start - in_slice;
            match runs.last_mut() {
                _ if start >= end => {}
                Some(last)
                    if last.start_in_whole + last.held.len() == start_in_whole
                        && last.held.end == start - held.start =>
                {
                    last.held.end = end - held.start;
                }
                _ => runs.push(Run { held: start - held.start..end - held.start, start_in_whole }),
            }
        }
        runs
    }

    /// Views of the elements that it owns.
    pub fn owned(&self, what: Sharded, held: &Tensor) -> Result<Vec<Tensor>> {
        if !self.split.parts.overlap() {
            return Ok(vec![held.clone()]);
        }
        let flat = held.flatten_all()?;
        self.owned_runs(what).into_iter().map(|run| Ok(flat.narrow(0, run.held.start, run.held.len())?)).collect()
    }

    /// Gives each part of a slice's `gradient` the sum of what its holders found.
    pub fn add_up_copies(&self, gradient: &Tensor) -> Result<()> {
        let Split { axis, parts, is_repeated, .. } = &self.split;
        if *is_repeated || !parts.overlap() {
            return Ok(());
        }
        let all = parts.take_backward(gradient, *axis)?;
        self.tensor.sum_in_place(&all)?;
        Ok(gradient.slice_set(&parts.take(all, *axis)?, 0, 0)?)
    }
}

fn gather(group: Group, parts: &Parts, axis: usize, slice: Tensor) -> Result<Tensor> {
    if group.size() == 1 {
        return Ok(slice);
    }
    let longest = (0..group.size()).map(|rank| parts.length_on(rank)).max().unwrap_or(0);
    let padded = slice.pad_with_zeros(axis, 0, longest - parts.own_length())?;
    let all = group.all_gather(&padded)?.wait()?.chunk(group.size(), 0)?;
    parts.join(&all.iter().map(|flat| flat.reshape(padded.shape())).collect::<Result<Vec<_>, _>>()?, axis)
}
