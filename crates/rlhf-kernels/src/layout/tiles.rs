//! Which tiles of queries attend to which tiles of keys, for the GPU's backward pass of attention.

use super::{Indices, Segments, running_totals};
use crate::Heads;
use crate::workspace::BACKWARD_SCRATCH_ROWS;

/// The rows in a tile, and in a step through the other operand. Both must match `attention_tiles.cuh`.
pub const TILE: usize = 64;
const STEP: usize = 32;

/// The smallest number of query rows that a job is given, unless fewer are left.
const MIN_JOB_ROWS: usize = 16 * STEP;

/// The work lists for one packed batch.
pub struct Tiles {
    pub window: Option<usize>,
    /// [`Segments::reach`], `[tokens]`.
    pub reach: Indices,
    /// [`Segments::earliest`], `[tokens]`.
    pub earliest: Indices,
    /// A tile of queries attends to the steps of keys that start at the rows `firsts[starts[tile]..starts[tile + 1]]`.
    pub starts: Indices,
    pub firsts: Indices,
    /// `[jobs, 3]`: a tile of keys, the first row of the queries that the job covers, and its number of steps.
    pub jobs: Indices,
    /// `[jobs]`: the first column of `jobs`.
    pub job_tiles: Indices,
}

impl Tiles {
    pub fn new(segments: &Segments, heads: Heads) -> Self {
        let reach = segments.reach();
        let earliest = segments.earliest(heads);
        let earliest_in_step = chunk_minima(&earliest, STEP);
        let earliest_in_tile = chunk_minima(&earliest, TILE);

        let mut key_steps = vec![Vec::new(); earliest_in_tile.len()];
        for (step, query_end) in query_ends(&reach, &earliest_in_step, STEP).into_iter().enumerate() {
            let first_key = step * STEP;
            for tile in first_key / TILE..query_end.div_ceil(TILE) {
                if earliest_in_tile[tile] < first_key + STEP {
                    key_steps[tile].push(first_key);
                }
            }
        }

        // Each job needs a tile of scratch memory. Jobs grow with the total work, so that each tile of keys has only a
        // few at any sequence length.
        let tile_query_ends = query_ends(&reach, &earliest_in_step, TILE);
        let work: usize = tile_query_ends.iter().enumerate().map(|(tile, end)| end - tile * TILE).sum();
        let job_rows =
            work.div_ceil((BACKWARD_SCRATCH_ROWS - 1) * key_steps.len()).next_multiple_of(STEP).max(MIN_JOB_ROWS);
        let mut jobs = Vec::new();
        for (tile, &end) in tile_query_ends.iter().enumerate() {
            for first_query in (tile * TILE..end).step_by(job_rows) {
                let steps = (end - first_query).min(job_rows).div_ceil(STEP);
                jobs.push([tile, first_query, steps]);
            }
        }
        Self {
            starts: running_totals(key_steps.iter().map(Vec::len)),
            firsts: key_steps.into_iter().flatten().collect(),
            job_tiles: jobs.iter().map(|job| job[0]).collect(),
            jobs: jobs.into_iter().flatten().collect(),
            reach: reach.into_iter().collect(),
            earliest: earliest.into_iter().collect(),
            window: heads.window,
        }
    }
}

fn chunk_minima(values: &[usize], size: usize) -> Vec<usize> {
    values.chunks(size).map(|chunk| chunk.iter().copied().min().unwrap_or(0)).collect()
}

/// Returns, for each chunk of `size` keys, the end of the queries that attend to any of them.
fn query_ends(reach: &[usize], earliest_in_step: &[usize], size: usize) -> Vec<usize> {
    let mut ends = Vec::new();
    for (chunk, reach) in reach.chunks(size).enumerate() {
        let end = reach.iter().copied().max().unwrap_or(0);
        // With a sliding window, the later queries have left these keys behind.
        let key_end = (chunk + 1) * size;
        let last_step = earliest_in_step[..end.div_ceil(STEP)].iter().rposition(|&earliest| earliest < key_end);
        ends.push(end.min(last_step.map_or(0, |step| (step + 1) * STEP)));
    }
    ends
}
