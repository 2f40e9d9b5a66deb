//! Divides a packed batch's tokens for block-sparse attention, into those within the budget and those past it.

use super::{Indices, PageTables, Segment, Segments};

/// In [`SparseLayout::starts`], this marks a token within the budget. It must match `PADDING` in `decode.cuh`.
const WITHIN_BUDGET: u32 = u32::MAX;

pub struct SparseLayout {
    pub first_sparse_position: usize,
    /// The rows of the tokens within the budget. They attend only to each other, so they form a packed batch of their
    /// own, with the segments `dense_segments`.
    pub dense_rows: Indices,
    pub dense_segments: Segments,
    /// `[tokens]`
    pub positions: Indices,
    /// `[tokens]`: a token past the budget finds its sequence's position `p` in the row `key_rows[starts[token] + p]`.
    pub starts: Indices,
    pub key_rows: Indices,
}

impl SparseLayout {
    pub fn new(segments: &Segments, first_sparse_position: usize) -> Self {
        let mut dense_rows = Vec::new();
        let mut dense_segments = Vec::new();
        // For each row, the number of rows within the budget that come before it.
        let mut dense_index = Vec::new();
        let mut positions = Vec::new();
        let mut starts = Vec::new();
        let mut key_rows = Vec::new();
        for segment in segments.iter() {
            let first_position = segment.position();
            let length = segment.rows.len();
            let dense = first_sparse_position.saturating_sub(first_position).min(length);
            let first_dense = dense_rows.len();
            positions.extend(first_position..first_position + length);
            dense_index.extend((0..length).map(|row| first_dense + row.min(dense)));
            dense_rows.extend(segment.rows.clone().take(dense));
            if dense > 0 {
                let context = segment.context.iter().map(|rows| {
                    let start = dense_index[rows.start];
                    start..start + rows.len()
                });
                dense_segments.push(Segment { rows: first_dense..first_dense + dense, context: context.collect() });
            }
            starts.extend(std::iter::repeat_n(WITHIN_BUDGET, dense));
            if dense < length {
                starts.extend(std::iter::repeat_n(key_rows.len() as u32, length - dense));
                key_rows.extend(segment.visible().cloned().flatten());
            }
        }
        Self {
            first_sparse_position,
            dense_rows: dense_rows.into_iter().collect(),
            dense_segments: dense_segments.into_iter().collect(),
            positions: positions.into_iter().collect(),
            starts: starts.into_iter().collect(),
            key_rows: key_rows.into_iter().collect(),
        }
    }

    pub fn is_all_dense(&self) -> bool {
        self.key_rows.is_empty()
    }

    /// Describes the batch as a decode step with pages of one row, in which each token is a sequence. A token within
    /// the budget has no pages.
    pub fn page_tables(&self) -> PageTables<'_> {
        let sequence = |(&start, &position): (&u32, &u32)| {
            let tokens = position as usize + 1;
            let pages = if start == WITHIN_BUDGET { &[][..] } else { &self.key_rows[start as usize..][..tokens] };
            (pages, tokens)
        };
        PageTables { size: 1, sequences: self.starts.iter().zip(self.positions.iter()).map(sequence).collect() }
    }
}
