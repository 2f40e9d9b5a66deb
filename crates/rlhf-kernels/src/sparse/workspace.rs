//! The temporary memory of block-sparse attention on a GPU.

use crate::workspace::{Workspace, fast_attention};
use crate::{BlockSparsity, Heads, PAGE_SIZE};

/// The most rows of a packed batch that one launch of the indexer, or of the keys' backward pass, covers. This and
/// `KEY_TILE` must match `attention_sparse.cuh`.
pub(crate) const MAX_CHUNK_ROWS: usize = 2048;
/// The number of consecutive keys whose gradients one thread block computes.
pub(crate) const KEY_TILE: usize = 16;

impl BlockSparsity {
    /// Returns the workspace of the indexer and of sparse attention on tensor cores, for the attention layer's `heads`.
    /// It does not count the selection, which is a result.
    pub fn workspace(self, heads: Heads, backward: bool) -> Workspace {
        // The tokens within the budget are copied into a batch of their own, with their results and gradients.
        let copies = if backward { 2 } else { 1 } * 2 * (heads.query_width() + heads.key_width()) * size_of::<u16>();
        let mut per_token = copies + fast_attention(heads, backward).per_token;
        if backward {
            let key_sums = 2 * heads.key_width() * size_of::<f32>();
            let key_masks = MAX_CHUNK_ROWS / KEY_TILE * size_of::<u32>();
            per_token += key_sums + key_masks;
        }
        let scores = (MAX_CHUNK_ROWS * size_of::<f32>()).div_ceil(self.block_size);
        Workspace { per_token, per_key: scores, per_score: 0 }
    }

    /// Returns the number of float32 scores that the indexer keeps for decode steps of up to `max_rows` rows with
    /// `max_pages` pages each. All layers share them.
    pub fn decode_floats(self, max_rows: usize, max_pages: usize) -> usize {
        max_rows * self.scored_blocks(max_pages * PAGE_SIZE)
    }

    /// Returns the number of blocks that the last of a sequence's `tokens` scores, which is 0 within the budget.
    pub(crate) fn scored_blocks(self, tokens: usize) -> usize {
        if self.limits(tokens) { tokens / self.block_size } else { 0 }
    }
}
