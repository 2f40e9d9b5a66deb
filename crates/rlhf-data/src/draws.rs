//! The keys of a run's random numbers.

/// What random numbers are for. Each use has streams of its own, so that none disturbs another. A run resumes only
/// if the numbers stay as they are.
#[derive(Clone, Copy)]
pub enum Draws {
    Subset = 0,
    DataOrder = 1,
    Sampling = 2,
    Validation = 3,
    MiniBatches = 4,
    Plugins = 5,
    Bootstrap = 6,
    Mixture = 7,
}

impl Draws {
    pub fn key(self, seed: u64, step: usize, row: usize, sample: usize) -> [u64; 4] {
        [seed, (self as u64) << 56 | step as u64, row as u64, sample as u64]
    }
}
