//! The memory that a GPU's kernels work in, beside their inputs and results. The memory plan counts it from here.

use crate::reference::attention::MAX_QUERIES;
use crate::{DeltaHeads, Heads};

const FLOAT: usize = size_of::<f32>();

/// The most rows that attention's forward pass copies for one launch, for each token of the micro-batch.
pub(crate) const COPIED_KEY_ROWS: usize = 4;
/// The most float32 rows for each key, and for each value, that attention's backward pass adds up in.
pub(crate) const BACKWARD_SCRATCH_ROWS: usize = 3;
/// Decoding splits contexts until attention has about so many blocks, which is twice what the largest GPU runs at once.
const ENOUGH_BLOCKS: usize = 3072;
const MOST_SPLITS: usize = 32;
/// For each token and value head of the delta rule, the floats of `Prepared` in `delta_chunks.cuh`: its gates, its row
/// of the inverse, and its row of the scores.
pub(crate) const DELTA_PREPARED: [usize; 3] = [6, 64, 64];

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workspace {
    /// For each token of a micro-batch.
    pub per_token: usize,
    /// For each token of its longest sequence.
    pub per_key: usize,
    /// For each pair of a query and a key in one of the reference's products.
    pub per_score: usize,
}

impl Workspace {
    /// Enough for either.
    pub fn max(self, other: Self) -> Self {
        Self {
            per_token: self.per_token.max(other.per_token),
            per_key: self.per_key.max(other.per_key),
            per_score: self.per_score.max(other.per_score),
        }
    }

    /// For a micro-batch of so many `tokens`.
    pub fn bytes(self, tokens: usize, longest_sequence: usize) -> u64 {
        let scores = longest_sequence.min(MAX_QUERIES) as u64 * longest_sequence as u64;
        (self.per_token * tokens) as u64 + (self.per_key * longest_sequence) as u64 + self.per_score as u64 * scores
    }
}

/// Whether attention on tensor cores has kernels for such heads. They are for bfloat16.
pub fn has_fast_attention(heads: Heads) -> bool {
    matches!(heads.size, 64 | 128 | 256)
}

/// Of attention on tensor cores.
pub fn fast_attention(heads: Heads, backward: bool) -> Workspace {
    let copies = 2 * COPIED_KEY_ROWS * heads.key_width() * size_of::<u16>();
    let sums = 2 * BACKWARD_SCRATCH_ROWS * heads.key_width() * FLOAT;
    Workspace { per_token: if backward { sums.max(copies) } else { copies }, ..Workspace::default() }
}

/// Of attention from plain operations. It repeats the keys and values for each query head, and each step from the
/// scores to their gradient makes a new tensor.
pub fn reference_attention(heads: Heads, backward: bool) -> Workspace {
    Workspace {
        per_token: 2 * (heads.query_width() + heads.key_width()) * FLOAT,
        per_key: if backward { 5 } else { 3 } * heads.query_width() * FLOAT,
        per_score: (if backward { 6 } else { 4 } * heads.query + 3) * FLOAT,
    }
}

/// Of the delta rule, with its table of states.
pub fn delta_rule(heads: DeltaHeads, backward: bool) -> Workspace {
    let states = heads.state_width().div_ceil(64);
    let forward = states + heads.value * DELTA_PREPARED.iter().sum::<usize>();
    let gradients = states + 2 * heads.value * (heads.key_size + heads.value_size) + heads.width();
    Workspace { per_token: (forward + if backward { gradients } else { 0 }) * FLOAT, ..Workspace::default() }
}

/// The most parts that decoding's attention splits a context into, in a step of so many rows.
pub(crate) fn most_splits(heads: Heads, rows: usize) -> usize {
    (ENOUGH_BLOCKS / (rows * heads.key)).clamp(1, MOST_SPLITS)
}

/// The floats that the results of those parts take, for any step of up to so many rows.
pub fn split_floats(heads: Heads, most_rows: usize) -> usize {
    (1..=most_rows).map(|rows| rows * most_splits(heads, rows)).max().unwrap_or(1) * heads.query * (heads.size + 1)
}
