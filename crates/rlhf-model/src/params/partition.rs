//! How one axis of a parameter is divided among ranks. A rank's ranges of the axis, concatenated, are its *partition*.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use crate::ranks::GroupRank;

/// The ranges of one axis that each rank holds. Several ranks may hold the same range, and one rank may hold a range
/// twice, as happens to KV heads in GQA. The first holder *owns* it.
#[derive(Clone, Debug)]
pub(crate) struct AxisPartition {
    /// The length of the whole axis.
    pub length: usize,
    /// Each rank's ranges. Any two ranges are either equal or disjoint.
    by_rank: Vec<Vec<Range<usize>>>,
    rank: usize,
}

impl AxisPartition {
    /// Divides the axis into nearly equal ranges, of which the first is the longest. A rank that would get an empty
    /// range gets a copy of the element before it.
    pub fn even(length: usize, share: GroupRank) -> Self {
        let boundary = |rank: usize| (length * rank).div_ceil(share.ranks);
        let ranges_on = |rank: usize| {
            let end = boundary(rank + 1);
            let start = boundary(rank).min(end.saturating_sub(1));
            vec![start..end; 1]
        };
        Self { length, by_rank: (0..share.ranks).map(ranges_on).collect(), rank: share.rank }
    }

    /// Gives every rank the whole axis.
    pub fn replicated(length: usize, GroupRank { rank, ranks }: GroupRank) -> Self {
        Self { length, by_rank: vec![Vec::from([0..length; 1]); ranks], rank }
    }

    /// Returns the partition of `count` KV heads that matches this partition of query heads.
    pub fn kv_heads(&self, count: usize) -> Self {
        let keys_on = |queries: &Vec<Range<usize>>| {
            kv_heads_of(queries[0].clone(), self.length / count).into_iter().map(|key| key..key + 1).collect()
        };
        Self { length: count, by_rank: self.by_rank.iter().map(keys_on).collect(), rank: self.rank }
    }

    /// Replaces each element by `width` elements, such as a head by its columns.
    pub fn times(&self, width: usize) -> Self {
        let widen =
            |ranges: &Vec<Range<usize>>| ranges.iter().map(|range| range.start * width..range.end * width).collect();
        Self { length: self.length * width, by_rank: self.by_rank.iter().map(widen).collect(), rank: self.rank }
    }

    /// Concatenates several axes into one, as in a fused projection.
    pub fn chain(all: &[Self]) -> Self {
        let mut chained = Self { length: 0, by_rank: vec![Vec::new(); all[0].by_rank.len()], rank: all[0].rank };
        for next in all {
            for (ranges, more) in chained.by_rank.iter_mut().zip(&next.by_rank) {
                ranges.extend(more.iter().map(|range| chained.length + range.start..chained.length + range.end));
            }
            chained.length += next.length;
        }
        chained
    }

    pub fn ranks(&self) -> usize {
        self.by_rank.len()
    }

    pub fn length_on(&self, rank: usize) -> usize {
        self.by_rank[rank].iter().map(Range::len).sum()
    }

    /// Returns the length of this rank's partition.
    pub fn local_length(&self) -> usize {
        self.length_on(self.rank)
    }

    /// Returns where this rank's first range starts.
    pub fn start(&self) -> usize {
        self.start_on(self.rank)
    }

    pub fn local_ranges(&self) -> &[Range<usize>] {
        &self.by_rank[self.rank]
    }

    /// Returns where a rank's first range starts, or the axis's length for the rank after the last.
    pub fn start_on(&self, rank: usize) -> usize {
        self.by_rank.get(rank).map_or(self.length, |parts| parts[0].start)
    }

    /// Whether any range is held more than once.
    pub fn has_overlap(&self) -> bool {
        (0..self.ranks()).map(|rank| self.length_on(rank)).sum::<usize>() > self.length
    }

    /// Whether this rank holds only copies of ranges that other ranks own.
    pub fn is_redundant(&self) -> bool {
        self.owned().is_empty()
    }

    /// Returns each range that this rank owns, with its offset in the rank's partition.
    pub fn owned(&self) -> Vec<(usize, Range<usize>)> {
        self.owned_on(self.rank)
    }

    /// Returns each range that this rank holds, including copies, with its offset in the rank's partition.
    pub fn held(&self) -> Vec<(usize, Range<usize>)> {
        self.held_on(self.rank)
    }

    fn held_on(&self, rank: usize) -> Vec<(usize, Range<usize>)> {
        let mut held = Vec::new();
        let mut offset = 0;
        for range in &self.by_rank[rank] {
            held.push((offset, range.clone()));
            offset += range.len();
        }
        held
    }

    fn owned_on(&self, rank: usize) -> Vec<(usize, Range<usize>)> {
        let has_overlap = self.has_overlap();
        let mut owned = Vec::new();
        for (index, (offset, range)) in self.held_on(rank).into_iter().enumerate() {
            let mut earlier = self.by_rank[..rank].iter().flatten().chain(&self.by_rank[rank][..index]);
            let is_copy = has_overlap && earlier.any(|other| *other == range);
            if !is_copy {
                owned.push((offset, range));
            }
        }
        owned
    }

    /// Returns this rank's partition of `whole`. It is a copy unless the rank holds everything, so it does not keep
    /// `whole` alive.
    pub fn take(&self, whole: Tensor, axis: usize) -> Result<Tensor> {
        if self.ranks() == 1 || self.by_rank[self.rank] == [0..self.length; 1] {
            return Ok(whole);
        }
        let part = |part: &Range<usize>| whole.narrow(axis, part.start, part.len())?.force_contiguous();
        Ok(Tensor::cat(&self.by_rank[self.rank].iter().map(part).collect::<Result<Vec<_>, _>>()?, axis)?)
    }

    /// Runs the backward pass of [`take`](Self::take): adds each range of `partition` into zeros of the whole shape.
    pub fn take_backward(&self, partition: &Tensor, axis: usize) -> Result<Tensor> {
        let mut shape = partition.dims().to_vec();
        let mut start = 0;
        shape[axis] = self.length;
        let whole = Tensor::zeros(shape, partition.dtype(), partition.device())?;
        for part in &self.by_rank[self.rank] {
            let sum = (whole.narrow(axis, part.start, part.len())? + partition.narrow(axis, start, part.len())?)?;
            whole.slice_set(&sum, axis, part.start)?;
            start += part.len();
        }
        Ok(whole)
    }

    /// Rebuilds the whole tensor from every rank's partition.
    pub fn join(&self, partitions: &[Tensor], axis: usize) -> Result<Tensor> {
        let mut pieces = Vec::new();
        for (rank, partition) in partitions.iter().enumerate() {
            for (offset, range) in self.owned_on(rank) {
                pieces.push((range.start, partition.narrow(axis, offset, range.len())?.contiguous()?));
            }
        }
        pieces.sort_by_key(|(start, _)| *start);
        let pieces: Vec<Tensor> = pieces.into_iter().map(|(_, piece)| piece).collect();
        Ok(Tensor::cat(&pieces, axis)?)
    }
}

/// Returns the KV heads for a range of query heads. The kernels need every KV head to serve the same number of queries.
/// If they would not, each query head gets its own copy of its KV head.
pub(crate) fn kv_heads_of(queries: Range<usize>, queries_per_key: usize) -> Vec<usize> {
    let mut keys: Vec<usize> = queries.map(|query| query / queries_per_key).collect();
    let counts: Vec<usize> = keys.chunk_by(usize::eq).map(<[usize]>::len).collect();
    if counts.iter().all(|&count| count == counts[0]) {
        keys.dedup();
    }
    keys
}
