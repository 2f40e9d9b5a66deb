//! Streams of random numbers.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

/// Names a stream of random numbers. What is drawn depends on the key alone, never on what was drawn elsewhere.
pub type StreamKey = [u64; 4];

pub fn stream(key: StreamKey) -> ChaCha8Rng {
    let mut seed = [0; 32];
    seed.copy_from_slice(key.map(u64::to_le_bytes).as_flattened());
    ChaCha8Rng::from_seed(seed)
}
