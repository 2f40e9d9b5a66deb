//! Which tiles of keys and queries meet in the GPU's backward pass of attention.

use super::{Indices, Segments, running_totals};
use crate::Heads;
use crate::workspace::BACKWARD_SCRATCH_ROWS;

/// As in `attention_tiles.cuh`.
pub const TILE: usize = 64;
const STEP: usize = 32;

/// The fewest rows of queries in a whole job.
const SHORTEST_JOB: usize = 16 * STEP;

/// The work for one pack.
pub struct Tiles {
    pub window: Option<usize>,
    /// Each `[tokens]`.
    pub reach: Indices,
    pub earliest: Indices,
    /// Each tile of queries sees the steps of keys that start at `firsts[starts[tile]..starts[tile + 1]]`.
    pub starts: Indices,
    pub firsts: Indices,
    /// `[jobs, 3]`: a tile of keys, the first of the queries that see it, and how many steps of them.
    pub jobs: Indices,
    /// `[jobs]`: the first column of that.
    pub job_tiles: Indices,
}

impl Tiles {
    pub fn new(segments: &Segments, heads: Heads) -> Self {
        let reach = segments.reach();
        let earliest = segments.earliest(heads);
        let least =
            |rows: usize| Vec::from_iter(earliest.chunks(rows).map(|rows| rows.iter().copied().min().unwrap_or(0)));
        let of_steps = &least(STEP);
        let of_tiles = least(TILE);
        // For each run of so many keys, the end of the queries that see any of them.
        let furthest = |rows: usize| {
            reach.chunks(rows).enumerate().map(move |(at, reach)| {
                let end = reach.iter().copied().max().unwrap_or(0);
                let last = of_steps[..end.div_ceil(STEP)].iter().rposition(|&first| first < (at + 1) * rows);
                (at, end.min(last.map_or(0, |last| (last + 1) * STEP)))
            })
        };
        let mut seen = vec![Vec::new(); of_tiles.len()];
        for (step, end) in furthest(STEP) {
            let tiles = (step * STEP / TILE..end.div_ceil(TILE)).filter(|&tile| of_tiles[tile] < (step + 1) * STEP);
            tiles.for_each(|tile| seen[tile].push(step * STEP));
        }
        // Each job has a tile of scratch. They grow with the work, so that there are few for each tile at any length.
        let work: usize = furthest(TILE).map(|(tile, end)| end - tile * TILE).sum();
        let job = work.div_ceil((BACKWARD_SCRATCH_ROWS - 1) * seen.len()).next_multiple_of(STEP).max(SHORTEST_JOB);
        let of_tile = |(tile, end): (usize, usize)| {
            (tile * TILE..end).step_by(job).map(move |first| [tile, first, (end - first).min(job).div_ceil(STEP)])
        };
        let jobs: Vec<[usize; 3]> = furthest(TILE).flat_map(of_tile).collect();
        Self {
            starts: running_totals(seen.iter().map(Vec::len)),
            firsts: seen.into_iter().flatten().collect(),
            job_tiles: jobs.iter().map(|job| job[0]).collect(),
            jobs: jobs.into_iter().flatten().collect(),
            reach: reach.into_iter().collect(),
            earliest: earliest.into_iter().collect(),
            window: heads.window,
        }
    }
}
