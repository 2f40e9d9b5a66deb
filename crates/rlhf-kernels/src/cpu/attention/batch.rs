//! Splits the queries of a packed batch among tasks, for attention in either precision.
//!
//! A *head index* is `token × heads + head`. It locates one head in a `[tokens, heads × size]` buffer.

use std::ops::Range;

use candle_core::Shape;

use super::selected::SelectedKeys;
use crate::cpu::element::Precision;
use crate::cpu::memory::UninitTensor;
use crate::cpu::tasks::split_range;
use crate::{Heads, Segment};

/// Batches of queries, and their first keys, start at multiples of this. It is the widest tile of any kernel.
pub const ALIGNMENT: usize = 32;

/// The batches of queries that a kernel computes, one in each task. They are in the order of their tokens, and the KV
/// heads take turns.
pub enum Batches<'a> {
    /// Every query. If `causal` is set, a segment's keys include its own rows.
    Dense { ranges: Vec<QueryRange<'a>>, causal: bool },
    /// The queries past the budget of block-sparse attention.
    Sparse(SelectedKeys<'a>),
}

impl<'a> Batches<'a> {
    /// Returns batches of about `max_queries` or fewer, which cover every head of every segment.
    pub fn dense(segments: &'a [Segment], heads: Heads, causal: bool, max_queries: usize) -> Self {
        Self::Dense { ranges: QueryRange::all(segments, heads, max_queries), causal }
    }

    pub fn count(&self, heads: Heads) -> usize {
        match self {
            Self::Dense { ranges, .. } => ranges.len(),
            Self::Sparse(keys) => keys.batches(heads),
        }
    }

    pub fn get(&self, heads: Heads, index: usize) -> QueryBatch {
        match self {
            Self::Dense { ranges, causal } => ranges[index].batch(heads, *causal),
            Self::Sparse(keys) => keys.batch(heads, index),
        }
    }

    /// Allocates a result with a row for each token. The rows that no batch covers are zeros.
    pub fn output<T: Precision>(&self, shape: impl Into<Shape>) -> UninitTensor<T> {
        match self {
            Self::Dense { .. } => UninitTensor::new(shape),
            Self::Sparse(_) => UninitTensor::zeroed(shape),
        }
    }
}

/// Consecutive queries of one segment and one KV head.
pub struct QueryRange<'a> {
    segment: &'a Segment,
    key_head: usize,
    /// Queries are numbered `token × group size + head within the group`, where a group shares one KV head (GQA).
    queries: Range<usize>,
}

impl<'a> QueryRange<'a> {
    fn all(segments: &'a [Segment], heads: Heads, max_queries: usize) -> Vec<Self> {
        let group_size = heads.queries_per_kv_head();
        let mut ranges = Vec::new();
        for segment in segments {
            let first = segment.rows.start * group_size;
            let count = segment.rows.len() * group_size;
            let parts = count.div_ceil(max_queries.next_multiple_of(ALIGNMENT));
            for part in (0..parts).map(|part| split_range(part, parts, count, ALIGNMENT)) {
                let queries = first + part.start..first + part.end;
                ranges.extend((0..heads.key).map(|key_head| Self { segment, key_head, queries: queries.clone() }));
            }
        }
        ranges
    }

    /// Lists the queries and their keys. If `causal` is set, the keys include the segment's own rows.
    fn batch(&self, heads: Heads, causal: bool) -> QueryBatch {
        let Self { segment, key_head, ref queries } = *self;
        let group_size = heads.queries_per_kv_head();
        let own_rows = if causal { segment.rows.start..queries.end.div_ceil(group_size) } else { 0..0 };
        let context = segment.position();
        let visible = |token: usize| {
            let keys = context + if causal { token + 1 - segment.rows.start } else { 0 };
            heads.window_start(keys)..keys
        };
        let first_position = visible(queries.start / group_size).start / ALIGNMENT * ALIGNMENT;
        let mut key_indices = Vec::with_capacity(context + own_rows.len() - first_position);
        let mut position = 0;
        for rows in segment.context.iter().cloned().chain([own_rows]) {
            let skipped = first_position.saturating_sub(position);
            position += rows.len();
            key_indices.extend((rows.start + skipped..rows.end).map(|row| row * heads.key + key_head));
        }
        let (visible, head_indices) = tokens_and_head_indices(queries.clone(), heads, key_head)
            .map(|(token, index)| (visible(token), index))
            .unzip();
        QueryBatch { head_indices, key_indices, first_position, visible }
    }
}

/// The queries of one task, and the keys that they attend to.
pub struct QueryBatch {
    /// The head index of each query.
    pub head_indices: Vec<usize>,
    /// The head index of each key, in order of position, starting at `first_position`.
    key_indices: Vec<usize>,
    first_position: usize,
    /// For each query, the positions that it attends to. Neither end decreases from one query to the next.
    pub visible: Vec<Range<usize>>,
}

impl QueryBatch {
    /// Returns a batch in which every query attends to every key.
    pub fn unmasked(head_indices: Vec<usize>, key_indices: Vec<usize>) -> Self {
        let visible = vec![0..key_indices.len(); head_indices.len()];
        Self { head_indices, key_indices, first_position: 0, visible }
    }

    /// Splits the keys at positions that are multiples of `size`. Yields each block's first position and its keys.
    pub fn key_blocks(&self, size: usize) -> impl Iterator<Item = (usize, &[usize])> {
        let first_len = self.key_indices.len().min(size - self.first_position % size);
        let (first, rest) = self.key_indices.split_at(first_len);
        let later_starts = (self.first_position + first_len..).step_by(size);
        std::iter::once((self.first_position, first)).chain(later_starts.zip(rest.chunks(size)))
    }
}

/// Yields the token and the head index of each of a KV head's `queries`, which are numbered as in [`QueryRange`].
pub fn tokens_and_head_indices(
    queries: Range<usize>,
    heads: Heads,
    key_head: usize,
) -> impl Iterator<Item = (usize, usize)> {
    let group_size = heads.queries_per_kv_head();
    let mut token = queries.start / group_size;
    let mut head = queries.start % group_size;
    queries.map(move |_| {
        let found = (token, token * heads.query + key_head * group_size + head);
        head += 1;
        if head == group_size {
            token += 1;
            head = 0;
        }
        found
    })
}
