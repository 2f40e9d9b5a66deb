//! How a parameter is divided among the ranks. A rank takes the rows of its experts, then its tensor-parallel partition
//! of those, and finally its shard of that.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_core::Sharded;
use rlhf_dist::ProcessGroup;
use rlhf_kernels::to_host;

use crate::params::partition::AxisPartition;
use crate::params::shard::{Sharding, assemble};
use crate::ranks::Ranks;

/// How a layer asks for one of its parameters to be partitioned.
#[derive(Clone, Debug)]
pub(crate) struct ParamSplit {
    /// The expert-parallel partition of the first axis.
    pub experts: Option<AxisPartition>,
    /// The axis that tensor parallelism partitions, and its partition.
    pub axis: usize,
    pub parts: AxisPartition,
    /// Whether each tensor-parallel rank computes the full gradient of what it holds. Otherwise, the gradient of a
    /// replicated range is summed over the ranks that hold it.
    pub has_full_gradient: bool,
}

impl ParamSplit {
    /// Returns the shape of this rank's partition.
    pub fn shape(&self, whole: &[usize]) -> Vec<usize> {
        let mut shape = whole.to_vec();
        if let Some(experts) = &self.experts {
            shape[0] = experts.local_length();
        }
        shape[self.axis] = self.parts.local_length();
        shape
    }
}

/// One parameter's partition and sharding on this rank.
///
/// Where a method takes `what`, that names the kind of tensor: the parameter, its gradient or its optimizer state. Each
/// ZeRO stage shards more of these.
#[derive(Clone)]
pub(crate) struct ParamLayout {
    pub full_shape: Vec<usize>,
    /// The shape of this rank's partition, before it is sharded.
    pub shape: Vec<usize>,
    pub split: ParamSplit,
    pub sharding: Sharding,
    tensor: ProcessGroup,
    experts: ProcessGroup,
}

/// A range of elements that is contiguous both in this rank's tensor and in the full tensor.
pub(crate) struct ContiguousRange {
    /// The range in this rank's flattened tensor.
    pub held: Range<usize>,
    pub start_in_whole: usize,
}

impl ParamLayout {
    pub fn new(whole: Vec<usize>, split: ParamSplit, ranks: &Ranks) -> Self {
        let sharding = if split.experts.is_some() { ranks.expert_sharding } else { ranks.dense_sharding };
        Self {
            shape: split.shape(&whole),
            full_shape: whole,
            split,
            sharding,
            tensor: ranks.tensor,
            experts: ranks.experts,
        }
    }

    /// Returns this rank's part of a full tensor.
    pub fn local_part(&self, what: Sharded, whole: Tensor) -> Result<Tensor> {
        let ParamSplit { experts, axis, parts, .. } = &self.split;
        let rows = match experts {
            Some(experts) => experts.take(whole, 0)?,
            None => whole,
        };
        self.sharding.local_part(what, parts.take(rows, *axis)?)
    }

    /// All-gathers the full parameter onto the host, from each rank's part of it.
    pub fn gather(&self, held: &Tensor) -> Result<Tensor> {
        let ParamSplit { experts, axis, parts, .. } = &self.split;
        let mut held = to_host(held)?;
        if self.sharding.is_sharded(Sharded::Parameters) {
            held = assemble(self.sharding.shards.all_gather(&held)?, &self.shape)?;
        }
        let rows = all_gather_axis(self.tensor, parts, *axis, held)?;
        match experts {
            Some(experts) => all_gather_axis(self.experts, experts, 0, rows),
            None => Ok(rows),
        }
    }

    /// Returns the elements of its part that this rank owns. Its data-parallel replicas own the same ones.
    pub fn owned_ranges(&self, what: Sharded) -> Vec<ContiguousRange> {
        self.element_ranges(what, self.split.parts.owned())
    }

    /// Returns all the elements of this rank's part, except for a shard's padding.
    pub fn held_ranges(&self, what: Sharded) -> Vec<ContiguousRange> {
        self.element_ranges(what, self.split.parts.held())
    }

    /// Returns the shape of this rank's part, which is flat if it is a shard.
    pub fn local_shape(&self, what: Sharded) -> Vec<usize> {
        if self.sharding.is_sharded(what) { vec![self.sharding.shard_length(&self.shape)] } else { self.shape.clone() }
    }

    /// Maps ranges of the partitioned axis, each with its offset in the partition, to ranges of elements.
    fn element_ranges(&self, what: Sharded, axis_ranges: Vec<(usize, Range<usize>)>) -> Vec<ContiguousRange> {
        let ParamSplit { experts, axis, parts, .. } = &self.split;
        let outer: usize = self.shape[..*axis].iter().product();
        let inner: usize = self.shape[axis + 1..].iter().product();
        let first_expert_element =
            experts.as_ref().map_or(0, AxisPartition::start) * self.full_shape[1..].iter().product::<usize>();
        let shard = if self.sharding.is_sharded(what) {
            let length = self.sharding.shard_length(&self.shape);
            let rank = self.sharding.shards.rank();
            rank * length..(rank + 1) * length
        } else {
            0..usize::MAX
        };

        let mut ranges = Vec::<ContiguousRange>::new();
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
                    ranges.push(ContiguousRange { held, start_in_whole });
                }
            }
        }
        ranges
    }

    /// Returns views of the elements of `held` that this rank owns.
    pub fn owned(&self, what: Sharded, held: &Tensor) -> Result<Vec<Tensor>> {
        if !self.split.parts.has_overlap() {
            return Ok(vec![held.clone()]);
        }
        let flat = held.flatten_all()?;
        self.owned_ranges(what)
            .into_iter()
            .map(|range| Ok(flat.narrow(0, range.held.start, range.held.len())?))
            .collect()
    }

    /// Sums the gradient of each replicated range over the tensor-parallel ranks that hold it, in place.
    pub fn all_reduce_replicated(&self, gradient: &Tensor) -> Result<()> {
        let ParamSplit { axis, parts, has_full_gradient, .. } = &self.split;
        if *has_full_gradient || !parts.has_overlap() {
            return Ok(());
        }
        let all = parts.take_backward(gradient, *axis)?;
        self.tensor.all_reduce_in_place(&all)?;
        Ok(gradient.slice_set(&parts.take(all, *axis)?, 0, 0)?)
    }
}

/// All-gathers the ranks' partitions of one axis, which may differ in length.
fn all_gather_axis(group: ProcessGroup, parts: &AxisPartition, axis: usize, partition: Tensor) -> Result<Tensor> {
    if group.size() == 1 {
        return Ok(partition);
    }
    let longest = (0..group.size()).map(|rank| parts.length_on(rank)).max().unwrap_or(0);
    let padded = partition.pad_with_zeros(axis, 0, longest - parts.local_length())?;
    let mut partitions = Vec::new();
    for flat in group.all_gather(&padded)?.wait()?.chunk(group.size(), 0)? {
        partitions.push(flat.reshape(padded.shape())?);
    }
    parts.join(&partitions, axis)
}
