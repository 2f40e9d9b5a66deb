//! How a parameter is divided among the ranks. A rank takes the rows of its experts, then its tensor-parallel partition
//! of those, and finally its shard of that.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_core::Sharded;
use rlhf_dist::Group;
use rlhf_kernels::to_host;

use crate::params::parts::Parts;
use crate::params::shard::{Sharding, assemble};
use crate::ranks::Ranks;

/// How a layer asks for one of its parameters to be partitioned.
#[derive(Clone, Debug)]
pub(crate) struct Split {
    /// The expert-parallel partition of the first axis.
    pub experts: Option<Parts>,
    /// The axis that tensor parallelism partitions, and its partition.
    pub axis: usize,
    pub parts: Parts,
    /// Whether each tensor-parallel rank computes the full gradient of what it holds. Otherwise, the gradient of a
    /// replicated range is summed over the ranks that hold it.
    // RENAME: has_full_gradient
    pub is_repeated: bool,
}

impl Split {
    /// Returns the shape of this rank's partition.
    pub fn shape(&self, whole: &[usize]) -> Vec<usize> {
        let mut shape = whole.to_vec();
        if let Some(experts) = &self.experts {
            shape[0] = experts.own_length();
        }
        shape[self.axis] = self.parts.own_length();
        shape
    }
}

/// One parameter's partition and sharding on this rank.
///
/// Where a method takes `what`, that names the kind of tensor: the parameter, its gradient or its optimizer state. Each
/// ZeRO stage shards more of these.
#[derive(Clone)]
// RENAME: ParamLayout
pub(crate) struct Place {
    // RENAME: full_shape
    pub whole: Vec<usize>,
    /// The shape of this rank's partition, before it is sharded.
    pub shape: Vec<usize>,
    pub split: Split,
    pub sharding: Sharding,
    tensor: Group,
    experts: Group,
}

/// A range of elements that is contiguous both in this rank's tensor and in the full tensor.
// RENAME: ContiguousRange
pub(crate) struct Run {
    /// The range in this rank's flattened tensor.
    pub held: Range<usize>,
    pub start_in_whole: usize,
}

impl Place {
    pub fn new(whole: Vec<usize>, split: Split, ranks: &Ranks) -> Self {
        let sharding = if split.experts.is_some() { ranks.of_experts } else { ranks.dense };
        Self { shape: split.shape(&whole), whole, split, sharding, tensor: ranks.tensor, experts: ranks.experts }
    }

    /// Returns this rank's part of a full tensor.
    // RENAME: local_part
    pub fn part(&self, what: Sharded, whole: Tensor) -> Result<Tensor> {
        let Split { experts, axis, parts, .. } = &self.split;
        let rows = match experts {
            Some(experts) => experts.take(whole, 0)?,
            None => whole,
        };
        self.sharding.part(what, parts.take(rows, *axis)?)
    }

    /// All-gathers the full parameter onto the host, from each rank's part of it.
    pub fn gather(&self, held: &Tensor) -> Result<Tensor> {
        let Split { experts, axis, parts, .. } = &self.split;
        let mut held = to_host(held)?;
        if self.sharding.divides(Sharded::Parameters) {
            held = assemble(self.sharding.shards.all_gather(&held)?, &self.shape)?;
        }
        let rows = all_gather_axis(self.tensor, parts, *axis, held)?;
        match experts {
            Some(experts) => all_gather_axis(self.experts, experts, 0, rows),
            None => Ok(rows),
        }
    }

    /// Returns the elements of its part that this rank owns. Its data-parallel replicas own the same ones.
    // RENAME: owned_ranges
    pub fn owned_runs(&self, what: Sharded) -> Vec<Run> {
        self.element_ranges(what, self.split.parts.owned())
    }

    /// Returns all the elements of this rank's part, except for a shard's padding.
    // RENAME: held_ranges
    pub fn held_runs(&self, what: Sharded) -> Vec<Run> {
        self.element_ranges(what, self.split.parts.held())
    }

    /// Returns the shape of this rank's part, which is flat if it is a shard.
    // RENAME: local_shape
    pub fn held_shape(&self, what: Sharded) -> Vec<usize> {
        if self.sharding.divides(what) { vec![self.sharding.shard_length(&self.shape)] } else { self.shape.clone() }
    }

    /// Maps ranges of the partitioned axis, each with its offset in the partition, to ranges of elements.
    fn element_ranges(&self, what: Sharded, axis_ranges: Vec<(usize, Range<usize>)>) -> Vec<Run> {
        let Split { experts, axis, parts, .. } = &self.split;
        let outer: usize = self.shape[..*axis].iter().product();
        let inner: usize = self.shape[axis + 1..].iter().product();
        let first_expert_element = experts.as_ref().map_or(0, Parts::start) * self.whole[1..].iter().product::<usize>();
        let shard = if self.sharding.divides(what) {
            let length = self.sharding.shard_length(&self.shape);
            let rank = self.sharding.shards.rank();
            rank * length..(rank + 1) * length
        } else {
            0..usize::MAX
        };

        let mut ranges = Vec::<Run>::new();
        for row in 0..outer {
            for (offset, range) in &axis_ranges {
                let in_partition = (row * self.shape[*axis] + offset) * inner;
                let start = in_partition.max(shard.start);
                let end = (in_partition + range.len() * inner).min(shard.end);
                if start >= end {
                    continue;
                }
                let held = start - shard.start..end - shard.start;
                let start_in_whole =
                    first_expert_element + (row * parts.length + range.start) * inner + start - in_partition;
                if let Some(last) = ranges.last_mut()
                    && last.held.end == held.start
                    && last.start_in_whole + last.held.len() == start_in_whole
                {
                    last.held.end = held.end;
                } else {
                    ranges.push(Run { held, start_in_whole });
                }
            }
        }
        ranges
    }

    /// Returns views of the elements of `held` that this rank owns.
    pub fn owned(&self, what: Sharded, held: &Tensor) -> Result<Vec<Tensor>> {
        if !self.split.parts.overlap() {
            return Ok(vec![held.clone()]);
        }
        let flat = held.flatten_all()?;
        self.owned_runs(what).into_iter().map(|range| Ok(flat.narrow(0, range.held.start, range.held.len())?)).collect()
    }

    /// Sums the gradient of each replicated range over the tensor-parallel ranks that hold it, in place.
    pub fn all_reduce_replicated(&self, gradient: &Tensor) -> Result<()> {
        let Split { axis, parts, is_repeated, .. } = &self.split;
        if *is_repeated || !parts.overlap() {
            return Ok(());
        }
        let all = parts.take_backward(gradient, *axis)?;
        self.tensor.sum_in_place(&all)?;
        Ok(gradient.slice_set(&parts.take(all, *axis)?, 0, 0)?)
    }
}

/// All-gathers the ranks' partitions of one axis, which may differ in length.
fn all_gather_axis(group: Group, parts: &Parts, axis: usize, partition: Tensor) -> Result<Tensor> {
    if group.size() == 1 {
        return Ok(partition);
    }
    let longest = (0..group.size()).map(|rank| parts.length_on(rank)).max().unwrap_or(0);
    let padded = partition.pad_with_zeros(axis, 0, longest - parts.own_length())?;
    let mut partitions = Vec::new();
    for flat in group.all_gather(&padded)?.wait()?.chunk(group.size(), 0)? {
        partitions.push(flat.reshape(padded.shape())?);
    }
    parts.join(&partitions, axis)
}
