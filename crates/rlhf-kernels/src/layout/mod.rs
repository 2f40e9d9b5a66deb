//! Where tokens are, in a packed batch and in the KV cache.
//!
//! These structures are built on the host. Each is uploaded to the GPU on first use and cached, so the blocks of a
//! forward pass upload nothing more.

pub(crate) mod scan;
pub(crate) mod sparse;
#[cfg(any(test, feature = "cuda"))]
pub(crate) mod tiles;
#[cfg(any(test, feature = "cuda"))]
pub(crate) mod varlen;

use std::ops::{Deref, Range};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use candle_core::{Device, Result, Tensor};

use crate::{BlockSparsity, Heads, Predecessor};

/// Returns the value in `cell`, after initialising it with `make` if it is empty.
pub(crate) fn cached<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let value = make()?;
    Ok(cell.get_or_init(|| value))
}

/// Row numbers, token ids or positions. They cache their copy on the device, and so must be used on one device only.
#[derive(Default)]
pub struct Indices {
    values: Vec<u32>,
    tensor: OnceLock<Tensor>,
    /// The permutation that brings equal values together, and where each group of equal values starts in it.
    #[cfg(feature = "cuda")]
    pub(crate) groups: OnceLock<Box<[Indices; 2]>>,
}

impl Indices {
    pub fn tensor(&self, device: &Device) -> Result<&Tensor> {
        cached(&self.tensor, || Tensor::new(&self.values[..], device))
    }

    /// Returns the indices of the values that are in `range`, and those values relative to the start of `range`.
    pub fn within(&self, range: Range<usize>) -> [Self; 2] {
        let selected = || (0..self.len()).filter(|&index| range.contains(&(self[index] as usize)));
        [selected().collect(), selected().map(|index| self[index] as usize - range.start).collect()]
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

/// Consecutive tokens of one sequence in a packed batch. Each attends to all of `context`, and causally to `rows`.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub rows: Range<usize>,
    /// The rows of earlier segments that hold this sequence's shared prefix.
    pub context: Vec<Range<usize>>,
}

impl Segment {
    /// Returns the position of the segment's first token within its sequence.
    pub(crate) fn position(&self) -> usize {
        self.context.iter().map(Range::len).sum()
    }

    /// Returns the predecessor of each of the segment's rows.
    pub fn predecessors(&self) -> impl Iterator<Item = Predecessor> {
        let first = self.context.last().map_or(Predecessor::Nothing, |rows| Predecessor::Row(rows.end - 1));
        [first].into_iter().chain((self.rows.start..self.rows.end - 1).map(Predecessor::Row))
    }

    /// Returns the ranges of rows that the segment's last token attends to.
    pub(crate) fn visible(&self) -> impl Iterator<Item = &Range<usize>> {
        self.context.iter().chain([&self.rows])
    }
}

/// The segments that cover a packed batch's rows, in order. They form a tree of shared prefixes that is laid out depth
/// first, so the rows that attend to any one row are contiguous.
#[derive(Default)]
pub struct Segments {
    list: Vec<Segment>,
    /// One for each budget of block-sparse attention.
    sparse_layouts: Mutex<Vec<Arc<sparse::SparseLayout>>>,
    /// The backward pass's tiles, without a sliding window and with one.
    #[cfg(feature = "cuda")]
    pub(crate) tiles: [OnceLock<tiles::Tiles>; 2],
    #[cfg(feature = "cuda")]
    pub(crate) varlen_launches: OnceLock<Vec<varlen::VarlenLaunch>>,
}

impl Segments {
    /// Returns, for each row, the end of the range of rows that attend to it.
    pub(crate) fn reach(&self) -> Vec<usize> {
        let mut reach = vec![0; self.tokens()];
        for segment in self.iter() {
            for rows in segment.visible() {
                reach[rows.clone()].fill(segment.rows.end);
            }
        }
        reach
    }

    pub(crate) fn sparse_layout(&self, sparsity: BlockSparsity) -> Arc<sparse::SparseLayout> {
        let position = sparsity.first_sparse_position();
        let mut layouts = self.sparse_layouts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(layout) = layouts.iter().find(|layout| layout.first_sparse_position == position) {
            return layout.clone();
        }
        let layout = Arc::new(sparse::SparseLayout::new(self, position));
        layouts.push(layout.clone());
        layout
    }

    pub(crate) fn tokens(&self) -> usize {
        self.last().map_or(0, |last| last.rows.end)
    }

    /// Returns, for each row, the first row in its sliding window. Query `i` attends to key `j` if `earliest[i] <= j <=
    /// i < reach[j]`.
    pub(crate) fn earliest(&self, heads: Heads) -> Vec<usize> {
        let Some(window) = heads.window else { return vec![0; self.tokens()] };
        let mut earliest = Vec::with_capacity(self.tokens());
        for segment in self.iter() {
            // The sequence's rows, delayed by `window - 1` positions.
            let delayed = std::iter::repeat_n(0, window - 1).chain(segment.visible().cloned().flatten());
            earliest.extend(delayed.skip(segment.position()).take(segment.rows.len()));
        }
        earliest
    }

    /// Returns the number of attention scores of one head: the pairs of a query and a key that it attends to.
    pub fn pairs(&self, heads: Heads) -> usize {
        let keys = self.iter().flat_map(|segment| segment.position() + 1..=segment.position() + segment.rows.len());
        keys.map(|keys| keys - heads.window_start(keys)).sum()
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

/// The page tables of the sequences in a decode step.
pub struct PageTables<'a> {
    /// The number of tokens in a page.
    pub(crate) size: usize,
    /// Each sequence's pages in order, and its number of tokens.
    pub(crate) sequences: Vec<(&'a [u32], usize)>,
}

impl PageTables<'_> {
    pub(crate) fn sequences(&self) -> usize {
        self.sequences.len()
    }

    pub(crate) fn tokens(&self, sequence: usize) -> usize {
        self.sequences[sequence].1
    }

    /// Returns the row of the KV cache that holds one of a sequence's tokens.
    #[inline(always)]
    pub(crate) fn slot(&self, sequence: usize, position: usize) -> usize {
        self.sequences[sequence].0[position / self.size] as usize * self.size + position % self.size
    }

    /// Describes the decode step as segments: each sequence has one query, whose context is its slots in the KV cache.
    pub(crate) fn segments(&self) -> Vec<Segment> {
        let segment = |row: usize| Segment { rows: row..row + 1, context: self.slots(row).collect() };
        (0..self.sequences()).map(segment).collect()
    }

    /// Returns the ranges of rows of the KV cache that hold a sequence's tokens.
    pub(crate) fn slots(&self, sequence: usize) -> impl Iterator<Item = Range<usize>> {
        let (pages, tokens) = self.sequences[sequence];
        pages.iter().zip((0..tokens).step_by(self.size)).map(move |(&page, before)| {
            let start = page as usize * self.size;
            start..start + self.size.min(tokens - before)
        })
    }
}

/// Returns the cumulative sums of `counts`, starting with 0.
#[cfg(any(test, feature = "cuda"))]
pub(crate) fn running_totals(counts: impl IntoIterator<Item = usize>) -> Indices {
    let mut totals = vec![0];
    let mut total = 0;
    for count in counts {
        total += count;
        totals.push(total);
    }
    totals.into_iter().collect()
}
