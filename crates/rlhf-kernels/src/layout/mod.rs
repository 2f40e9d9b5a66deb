//! Where tokens lie: in a pack, and in the KV cache. These are made on the host. A GPU gets what it needs of one when
//! it is first used and keeps that, so the blocks of a pass upload nothing more.

pub(crate) mod scan;
#[cfg(any(test, feature = "cuda"))]
pub(crate) mod tiles;
#[cfg(any(test, feature = "cuda"))]
pub(crate) mod unshared;

use std::ops::{Deref, Range};
use std::sync::OnceLock;

use candle_core::{Device, Result, Tensor};

use crate::{Before, Heads};

pub(crate) fn cached<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(made) => Ok(made),
        None => make().map(|made| cell.get_or_init(|| made)),
    }
}

/// Row numbers, tokens or positions, for use on one device.
#[derive(Default)]
pub struct Indices {
    values: Vec<u32>,
    tensor: OnceLock<Tensor>,
    /// The order that brings equal values together, and where each run of them starts in it.
    #[cfg(feature = "cuda")]
    pub(crate) groups: OnceLock<Box<[Indices; 2]>>,
}

impl Indices {
    pub fn tensor(&self, device: &Device) -> Result<&Tensor> {
        cached(&self.tensor, || Tensor::new(&self.values[..], device))
    }

    /// The places of the values that lie in a range, and those values less its start.
    pub fn within(&self, range: Range<usize>) -> [Self; 2] {
        let places = || (0..self.len()).filter(|&at| range.contains(&(self[at] as usize)));
        [places().collect(), places().map(|at| self[at] as usize - range.start).collect()]
    }

    pub(crate) fn are_below(&self, limit: usize) -> bool {
        self.iter().all(|&value| (value as usize) < limit)
    }
}

impl FromIterator<u32> for Indices {
    fn from_iter<I: IntoIterator<Item = u32>>(values: I) -> Self {
        Self { values: values.into_iter().collect(), ..Self::default() }
    }
}

impl FromIterator<usize> for Indices {
    fn from_iter<I: IntoIterator<Item = usize>>(values: I) -> Self {
        values.into_iter().map(|value| value as u32).collect()
    }
}

impl Deref for Indices {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.values
    }
}

/// Consecutive tokens of one sequence. Each attends to all of `context`, and to `rows` up to itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub rows: Range<usize>,
    /// The rows of earlier segments that hold this sequence's start.
    pub context: Vec<Range<usize>>,
}

impl Segment {
    /// The position of its first token.
    pub(crate) fn position(&self) -> usize {
        self.context.iter().map(Range::len).sum()
    }

    /// What comes before each of its rows.
    pub fn predecessors(&self) -> impl Iterator<Item = Before> {
        let first = self.context.last().map_or(Before::Nothing, |rows| Before::Row(rows.end - 1));
        [first].into_iter().chain((self.rows.start..self.rows.end - 1).map(Before::Row))
    }

    /// The rows that its last token attends to.
    pub(crate) fn visible(&self) -> impl Iterator<Item = &Range<usize>> {
        self.context.iter().chain([&self.rows])
    }
}

/// Segments that cover a pack's rows in order. They form a tree of shared prefixes and are laid out depth first, so the
/// rows that attend to any one row are consecutive.
#[derive(Default)]
pub struct Segments {
    list: Vec<Segment>,
    #[cfg(feature = "cuda")]
    /// Without a window, and with one.
    pub(crate) tiles: [OnceLock<tiles::Tiles>; 2],
    #[cfg(feature = "cuda")]
    pub(crate) unshared: OnceLock<Vec<unshared::Unshared>>,
}

impl Segments {
    /// For each row, the end of the rows that attend to it.
    pub(crate) fn reach(&self) -> Vec<usize> {
        let mut reach = vec![0; self.last().map_or(0, |last| last.rows.end)];
        for segment in self.iter() {
            segment.visible().for_each(|rows| reach[rows.clone()].fill(segment.rows.end));
        }
        reach
    }

    /// For each row, the first row within its window. Query `i` sees key `j` if `earliest[i] <= j <= i < reach[j]`.
    pub(crate) fn earliest(&self, heads: Heads) -> Vec<usize> {
        let Some(window) = heads.window else { return vec![0; self.last().map_or(0, |last| last.rows.end)] };
        let of_segment = |segment: &Segment| {
            let firsts = std::iter::repeat_n(0, window - 1).chain(segment.visible().cloned().flatten());
            firsts.skip(segment.position()).take(segment.rows.len()).collect::<Vec<_>>()
        };
        self.iter().flat_map(of_segment).collect()
    }

    /// The count of pairs of a query and a key that it sees.
    pub fn pairs(&self, heads: Heads) -> usize {
        let keys = self.iter().flat_map(|segment| segment.position() + 1..=segment.position() + segment.rows.len());
        keys.map(|keys| keys - heads.first_seen(keys)).sum()
    }
}

impl FromIterator<Segment> for Segments {
    fn from_iter<I: IntoIterator<Item = Segment>>(list: I) -> Self {
        let mut segments = Self::default();
        segments.list.extend(list);
        segments
    }
}

impl Deref for Segments {
    type Target = [Segment];

    fn deref(&self) -> &[Segment] {
        &self.list
    }
}

/// Where each decoding sequence's keys and values lie in the cache.
pub struct Pages<'a> {
    /// Slots in a page.
    pub(crate) size: usize,
    /// Each one's pages in order, and its count of tokens.
    pub(crate) sequences: Vec<(&'a [u32], usize)>,
}

impl Pages<'_> {
    pub(crate) fn sequences(&self) -> usize {
        self.sequences.len()
    }

    pub(crate) fn tokens(&self, sequence: usize) -> usize {
        self.sequences[sequence].1
    }

    pub(crate) fn slots(&self, sequence: usize) -> impl Iterator<Item = Range<usize>> {
        let (pages, tokens) = self.sequences[sequence];
        pages.iter().zip((0..tokens).step_by(self.size)).map(move |(&page, before)| {
            let start = page as usize * self.size;
            start..start + self.size.min(tokens - before)
        })
    }
}

/// 0, and the total after each count.
#[cfg(any(test, feature = "cuda"))]
pub(crate) fn running_totals(counts: impl IntoIterator<Item = usize>) -> Indices {
    let add = |total: &mut usize, count| {
        *total += count;
        Some(*total)
    };
    [0].into_iter().chain(counts).scan(0, add).collect()
}
