//! A packed batch in the variable-length format that the GPU's forward attention takes, which has no shared prefixes.
//!
//! Each segment becomes a sequence whose keys are those of its context, followed by those of its own rows. It then has
//! fewer queries than keys, and the causal mask aligns their ends.

use std::ops::Range;

use super::tiles::TILE;
use super::{Indices, Segment, running_totals};
use crate::workspace::COPIED_KEY_ROWS;

/// Sequences are the second axis of flash-attn's grid, which CUDA limits to this.
const MAX_SEQUENCES: usize = 65_535;

/// The consecutive segments that one kernel launch covers.
pub struct VarlenLaunch {
    /// `[segments + 1]`: the boundaries of the queries among the packed batch's rows, as in `cu_seqlens_q`.
    pub query_ends: Indices,
    /// `[segments + 1]`: the boundaries of the keys among this launch's key rows, as in `cu_seqlens_k`.
    pub key_ends: Indices,
    /// `None` if no prefix is shared, so that the keys are read in place.
    pub copies: Option<KeyCopies>,
    /// `[tiles, 2]`: a segment, and the first row of one tile of its queries.
    pub tiles: Indices,
}

/// Ranges of the packed batch's keys and values, which are concatenated into a copy.
pub struct KeyCopies {
    /// `[ranges]`: where each range starts in the packed batch.
    pub sources: Indices,
    /// `[ranges + 1]`: where each range starts in the copy.
    pub starts: Indices,
}

fn key_count(segment: &Segment) -> usize {
    segment.visible().map(Range::len).sum()
}

impl VarlenLaunch {
    /// Divides the segments among launches, each of which copies a bounded number of rows. A single launch would copy a
    /// long prefix once for each of its continuations.
    pub fn launches(segments: &[Segment]) -> Vec<Self> {
        let max_keys = COPIED_KEY_ROWS * segments.last().map_or(0, |last| last.rows.end);
        let shares_prefixes = segments.iter().any(|segment| !segment.context.is_empty());
        let mut launches = Vec::new();
        let mut start = 0;
        while start < segments.len() {
            let mut end = start + 1;
            let mut keys = key_count(&segments[start]);
            while end < segments.len() && end - start < MAX_SEQUENCES {
                keys += key_count(&segments[end]);
                if keys > max_keys {
                    break;
                }
                end += 1;
            }
            launches.push(Self::new(&segments[start..end], shares_prefixes));
            start = end;
        }
        launches
    }

    fn new(segments: &[Segment], copies_keys: bool) -> Self {
        let ranges = || segments.iter().flat_map(Segment::visible);
        let query_ends =
            || [segments[0].rows.start].into_iter().chain(segments.iter().map(|segment| segment.rows.end)).collect();
        let mut tiles = Vec::new();
        for (index, segment) in segments.iter().enumerate() {
            for first_row in segment.rows.clone().step_by(TILE) {
                tiles.extend([index, first_row]);
            }
        }
        Self {
            query_ends: query_ends(),
            key_ends: if copies_keys { running_totals(segments.iter().map(key_count)) } else { query_ends() },
            copies: copies_keys.then(|| KeyCopies {
                sources: ranges().map(|rows| rows.start).collect(),
                starts: running_totals(ranges().map(Range::len)),
            }),
            tiles: tiles.into_iter().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_prefix_with_many_continuations_is_copied_in_bounded_launches() {
        let continuation =
            |index: usize| Segment { rows: 6000 + 25 * index..6025 + 25 * index, context: vec![0..6000; 1] };
        let prefix = Segment { rows: 0..6000, context: Vec::new() };
        let segments = Vec::from_iter([prefix].into_iter().chain((0..400).map(continuation)));

        let mut next_query = 0;
        for launch in VarlenLaunch::launches(&segments) {
            let copies = launch.copies.unwrap();
            assert!(copies.starts[copies.sources.len()] as usize <= COPIED_KEY_ROWS * 16_000);
            assert_eq!(copies.starts.last(), launch.key_ends.last());
            assert_eq!(launch.query_ends[0], next_query);
            assert_eq!(launch.tiles[..2], [0, next_query]);
            next_query = *launch.query_ends.last().unwrap();
        }
        assert_eq!(next_query, 16_000);
    }
}
