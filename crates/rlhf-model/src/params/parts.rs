//! How one axis of a parameter is divided among ranks. A rank's parts, end to end, are its *slice*.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use crate::ranks::Share;

/// Ranks' parts may overlap, and one rank may have a part twice. The first to have it *owns* it.
#[derive(Clone, Debug)]
pub(crate) struct Parts {
    /// Of the whole axis.
    pub length: usize,
    /// Each rank's. Two ranges are equal or apart.
    each: Vec<Vec<Range<usize>>>,
    rank: usize,
}

impl Parts {
    /// Nearly equal runs, of which the first is as long as any. A rank that would get none has a copy of the one
    /// before.
    pub fn even(length: usize, Share { rank, ranks }: Share) -> Self {
        let cut = |rank: usize| (length * rank).div_ceil(ranks);
        let part = |rank| Vec::from([cut(rank).min(cut(rank + 1).saturating_sub(1))..cut(rank + 1); 1]);
        Self { length, each: (0..ranks).map(part).collect(), rank }
    }

    /// Every rank has all of it.
    pub fn shared(length: usize, Share { rank, ranks }: Share) -> Self {
        Self { length, each: vec![Vec::from([0..length; 1]); ranks], rank }
    }

    /// The `count` key heads that go with these query heads.
    pub fn keys(&self, count: usize) -> Self {
        let of_rank = |queries: &Vec<Range<usize>>| {
            keys_of(queries[0].clone(), self.length / count).into_iter().map(|key| key..key + 1).collect()
        };
        Self { length: count, each: self.each.iter().map(of_rank).collect(), rank: self.rank }
    }

    /// With so many elements in place of each, as a head has.
    pub fn times(&self, width: usize) -> Self {
        let widen = |own: &Vec<Range<usize>>| own.iter().map(|it| it.start * width..it.end * width).collect();
        Self { length: self.length * width, each: self.each.iter().map(widen).collect(), rank: self.rank }
    }

    /// Of axes that lie end to end.
    pub fn chain(all: &[Self]) -> Self {
        let mut chained = Self { length: 0, each: vec![Vec::new(); all[0].each.len()], rank: all[0].rank };
        for next in all {
            for (own, more) in chained.each.iter_mut().zip(&next.each) {
                own.extend(more.iter().map(|it| chained.length + it.start..chained.length + it.end));
            }
            chained.length += next.length;
        }
        chained
    }

    pub fn ranks(&self) -> usize {
        self.each.len()
    }

    pub fn length_on(&self, rank: usize) -> usize {
        self.each[rank].iter().map(Range::len).sum()
    }

    /// Of this rank's slice.
    pub fn own_length(&self) -> usize {
        self.length_on(self.rank)
    }

    pub fn start(&self) -> usize {
        self.start_on(self.rank)
    }

    pub fn own(&self) -> &[Range<usize>] {
        &self.each[self.rank]
    }

    /// Where a rank's first part starts.
    pub fn start_on(&self, rank: usize) -> usize {
        self.each.get(rank).map_or(self.length, |parts| parts[0].start)
    }

    pub fn overlap(&self) -> bool {
        (0..self.ranks()).map(|rank| self.length_on(rank)).sum::<usize>() > self.length
    }

    /// Whether this rank has only copies of others' parts.
    pub fn is_spare(&self) -> bool {
        self.owned().is_empty()
    }

    /// Each part that this rank owns, with where it starts in the slice.
    pub fn owned(&self) -> Vec<(usize, Range<usize>)> {
        self.owned_on(self.rank)
    }

    /// The same for copies too.
    pub fn held(&self) -> Vec<(usize, Range<usize>)> {
        self.held_on(self.rank).collect()
    }

    fn held_on(&self, rank: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.each[rank].iter().scan(0, |end, part| Some((std::mem::replace(end, *end + part.len()), part.clone())))
    }

    fn owned_on(&self, rank: usize) -> Vec<(usize, Range<usize>)> {
        let earlier = |at: usize| self.each[..rank].iter().flatten().chain(&self.each[rank][..at]);
        let overlap = self.overlap();
        let owned = self
            .held_on(rank)
            .enumerate()
            .filter(|(at, (_, part))| !overlap || earlier(*at).all(|other| other != part));
        owned.map(|(_, held)| held).collect()
    }

    /// This rank's slice, in memory of its own.
    pub fn take(&self, whole: Tensor, axis: usize) -> Result<Tensor> {
        if self.ranks() == 1 || self.each[self.rank] == [0..self.length; 1] {
            return Ok(whole);
        }
        let part = |part: &Range<usize>| whole.narrow(axis, part.start, part.len())?.force_contiguous();
        Ok(Tensor::cat(&self.each[self.rank].iter().map(part).collect::<Result<Vec<_>, _>>()?, axis)?)
    }

    /// Zeros for the whole axis, to which each part of this rank's slice is added.
    pub fn take_backward(&self, slice: &Tensor, axis: usize) -> Result<Tensor> {
        let mut shape = slice.dims().to_vec();
        let mut start = 0;
        shape[axis] = self.length;
        let whole = Tensor::zeros(shape, slice.dtype(), slice.device())?;
        for part in &self.each[self.rank] {
            let sum = (whole.narrow(axis, part.start, part.len())? + slice.narrow(axis, start, part.len())?)?;
            whole.slice_set(&sum, axis, part.start)?;
            start += part.len();
        }
        Ok(whole)
    }

    /// The whole, from every rank's slice.
    pub fn join(&self, slices: &[Tensor], axis: usize) -> Result<Tensor> {
        let of_rank = |rank| self.owned_on(rank).into_iter().map(move |(start, part)| (part, rank, start));
        let mut parts: Vec<_> = (0..self.ranks()).flat_map(of_rank).collect();
        parts.sort_by_key(|(part, ..)| part.start);
        let parts =
            parts.into_iter().map(|(part, rank, start)| slices[rank].narrow(axis, start, part.len())?.contiguous());
        Ok(Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, axis)?)
    }
}

/// The key heads of some query heads, of which so many are `sharing` each. A kernel needs each key head to serve as
/// many queries. Where they would not, each query gets a copy.
pub(crate) fn keys_of(queries: Range<usize>, sharing: usize) -> Vec<usize> {
    let mut keys: Vec<usize> = queries.map(|query| query / sharing).collect();
    let runs: Vec<usize> = keys.chunk_by(usize::eq).map(<[usize]>::len).collect();
    if runs.iter().all(|&run| run == runs[0]) {
        keys.dedup();
    }
    keys
}
