//! The keys of a run's random number streams.

/// The purpose of a random stream. Each purpose has its own streams, so one use of randomness never shifts another. The
/// discriminants must not change, or stored runs would resume differently.
#[derive(Clone, Copy)]
pub enum RandomStream {
    Subset = 0,
    DataOrder = 1,
    Sampling = 2,
    Validation = 3,
    MiniBatches = 4,
    Plugins = 5,
    Bootstrap = 6,
    Mixture = 7,
    Curriculum = 8,
    GeneratedRows = 9,
}

impl RandomStream {
    /// Returns the key of this purpose's stream for one sample of one row at one step.
    pub fn key(self, seed: u64, step: usize, row: usize, sample: usize) -> [u64; 4] {
        [seed, (self as u64) << 56 | step as u64, row as u64, sample as u64]
    }
}
