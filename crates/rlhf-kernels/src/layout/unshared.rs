//! A pack as the GPU's forward pass of attention takes it: each segment is a sequence with keys of its own, its
//! context's and then its rows'. With fewer queries than keys, the causal mask lines up their ends.

use std::ops::Range;

use super::tiles::TILE;
use super::{Indices, Segment, running_totals};
use crate::workspace::COPIED_KEY_ROWS;

/// Sequences are the second axis of flash-attn's grid.
const MOST_SEQUENCES: usize = 65_535;

/// The consecutive segments that one launch attends for.
pub struct Unshared {
    /// Each `[segments + 1]`. The first counts the pack's rows, and the second the rows of this launch's keys.
    pub query_ends: Indices,
    pub key_ends: Indices,
    /// `None` if the pack shares no prefix, and so its own keys serve.
    pub copies: Option<KeyCopies>,
    /// `[tiles, 2]`: a segment, and the first row of a tile of its queries.
    pub tiles: Indices,
}

/// Ranges of the pack's rows, which are copied end to end.
pub struct KeyCopies {
    /// `[ranges]`: where each starts in the pack.
    pub sources: Indices,
    /// `[ranges + 1]`: where each starts in the copy.
    pub starts: Indices,
}

fn key_count(segment: &Segment) -> usize {
    segment.visible().map(Range::len).sum()
}

impl Unshared {
    /// A long prefix with many short continuations would be copied once for each of them. So the segments are divided
    /// among launches, each of which copies a bounded number of rows.
    pub fn launches(segments: &[Segment]) -> Vec<Self> {
        let most_keys = COPIED_KEY_ROWS * segments.last().map_or(0, |last| last.rows.end);
        let shares = segments.iter().any(|segment| !segment.context.is_empty());
        let mut launches = Vec::new();
        let mut rest = segments;
        while !rest.is_empty() {
            let mut keys = 0;
            let fits = |segment: &&Segment| {
                keys += key_count(segment);
                keys <= most_keys
            };
            let (own, later) = rest.split_at(rest.iter().take(MOST_SEQUENCES).take_while(fits).count().max(1));
            launches.push(Self::new(own, shares));
            rest = later;
        }
        launches
    }

    fn new(segments: &[Segment], copies_keys: bool) -> Self {
        let ranges = || segments.iter().flat_map(Segment::visible);
        let query_ends = || [segments[0].rows.start].into_iter().chain(segments.iter().map(|it| it.rows.end)).collect();
        let tiles_of = |(at, segment): (usize, &Segment)| segment.rows.clone().step_by(TILE).map(move |row| [at, row]);
        Self {
            query_ends: query_ends(),
            key_ends: if copies_keys { running_totals(segments.iter().map(key_count)) } else { query_ends() },
            copies: copies_keys.then(|| KeyCopies {
                sources: ranges().map(|rows| rows.start).collect(),
                starts: running_totals(ranges().map(Range::len)),
            }),
            tiles: segments.iter().enumerate().flat_map(tiles_of).flatten().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_prefix_with_many_continuations_is_copied_in_bounded_launches() {
        let continuation = |at: usize| Segment { rows: 6000 + 25 * at..6025 + 25 * at, context: vec![0..6000; 1] };
        let prefix = Segment { rows: 0..6000, context: Vec::new() };
        let segments = Vec::from_iter([prefix].into_iter().chain((0..400).map(continuation)));

        let mut next_query = 0;
        for launch in Unshared::launches(&segments) {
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
