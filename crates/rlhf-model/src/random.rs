//! Keyed random number streams.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

/// Identifies a stream of random numbers. A stream depends only on its key, never on the use of other streams.
pub type StreamKey = [u64; 4];

pub fn stream(key: StreamKey) -> ChaCha8Rng {
    let mut seed = [0; 32];
    seed.copy_from_slice(key.map(u64::to_le_bytes).as_flattened());
    ChaCha8Rng::from_seed(seed)
}
