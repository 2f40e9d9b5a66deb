//! The temporary memory that the GPU kernels need besides their inputs and results. The kernels and the memory estimate
//! both take their sizes from here.

use crate::layout::scan::MAX_CHUNK_ROWS;
use crate::reference::attention::MAX_QUERIES;
use crate::{DeltaHeads, Heads, MambaHeads};

const FLOAT_BYTES: usize = size_of::<f32>();

/// The largest number of key rows that attention's forward pass copies for one launch, per token of the micro-batch.
pub(crate) const COPIED_KEY_ROWS: usize = 4;
/// The largest number of float32 rows that attention's backward pass accumulates in, per key and per value.
pub(crate) const BACKWARD_SCRATCH_ROWS: usize = 3;
/// Decode attention splits contexts until it has about this many thread blocks, which is twice what the largest GPU
/// runs concurrently.
const TARGET_BLOCKS: usize = 3072;
const MAX_SPLITS: usize = 32;
/// The floats of `Prepared` in `delta_chunks.cuh`, per token and value head: the gates, a row of the inverse, and a row
/// of the scores.
pub(crate) const DELTA_PREPARED: [usize; 3] = [6, 64, 64];

/// A kernel's temporary memory, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workspace {
    /// The bytes per token of a micro-batch.
    pub per_token: usize,
    /// The bytes per token of the micro-batch's longest sequence.
    pub per_key: usize,
    /// The bytes per attention score in one chunk of the reference attention.
    pub per_score: usize,
}

impl Workspace {
    /// Returns a workspace that is large enough for either.
    pub fn max(self, other: Self) -> Self {
        Self {
            per_token: self.per_token.max(other.per_token),
            per_key: self.per_key.max(other.per_key),
            per_score: self.per_score.max(other.per_score),
        }
    }

    /// Returns the size for a micro-batch with this many tokens.
    pub fn bytes(self, tokens: usize, longest_sequence: usize) -> u64 {
        let scores = longest_sequence.min(MAX_QUERIES) as u64 * longest_sequence as u64;
        (self.per_token * tokens) as u64 + (self.per_key * longest_sequence) as u64 + self.per_score as u64 * scores
    }
}

/// Whether there are tensor-core attention kernels for this head size. They also need bfloat16.
pub fn has_fast_attention(heads: Heads) -> bool {
    matches!(heads.size, 64 | 128 | 256)
}

/// Returns the workspace of attention on tensor cores.
pub fn fast_attention(heads: Heads, backward: bool) -> Workspace {
    let copies = 2 * COPIED_KEY_ROWS * heads.key_width() * size_of::<u16>();
    let sums = 2 * BACKWARD_SCRATCH_ROWS * heads.key_width() * FLOAT_BYTES;
    Workspace { per_token: if backward { sums.max(copies) } else { copies }, ..Workspace::default() }
}

/// Returns the workspace of the reference attention. It repeats the keys and values for each query head, and each
/// operation on the scores allocates a new tensor.
pub fn reference_attention(heads: Heads, backward: bool) -> Workspace {
    Workspace {
        per_token: 2 * (heads.query_width() + heads.key_width()) * FLOAT_BYTES,
        per_key: if backward { 5 } else { 3 } * heads.query_width() * FLOAT_BYTES,
        per_score: (if backward { 6 } else { 4 } * heads.query + 3) * FLOAT_BYTES,
    }
}

/// Returns the workspace of the delta rule, including its table of states.
pub fn delta_rule(heads: DeltaHeads, backward: bool) -> Workspace {
    let states = heads.state_width().div_ceil(MAX_CHUNK_ROWS);
    let forward = states + heads.value * DELTA_PREPARED.iter().sum::<usize>();
    let gradients = states + 2 * heads.value * (heads.key_size + heads.value_size) + heads.width();
    Workspace { per_token: (forward + if backward { gradients } else { 0 }) * FLOAT_BYTES, ..Workspace::default() }
}

/// Returns the workspace of the selective scan, including its table of states.
pub fn selective_scan(heads: MambaHeads, backward: bool) -> Workspace {
    let states = heads.state_width().div_ceil(MAX_CHUNK_ROWS);
    // The CPU copies the intervals. In the backward pass it also keeps 6 floats of gates for each token and head, and
    // every device has 3 of their gradients.
    let forward = states + heads.heads;
    let gradients = states + (6 + 3) * heads.heads;
    Workspace { per_token: (forward + if backward { gradients } else { 0 }) * FLOAT_BYTES, ..Workspace::default() }
}

/// Returns the largest number of parts that decode attention splits a context into, in a step with this many rows.
pub(crate) fn max_splits(heads: Heads, rows: usize) -> usize {
    (TARGET_BLOCKS / (rows * heads.key)).clamp(1, MAX_SPLITS)
}

/// Returns the number of floats that the results of those parts need, for any step with up to `max_rows` rows.
pub fn split_floats(heads: Heads, max_rows: usize) -> usize {
    let parts = (1..=max_rows).map(|rows| rows * max_splits(heads, rows)).max().unwrap_or(1);
    // Each part has an output and a log-sum-exp for each query head.
    parts * heads.query * (heads.size + 1)
}
