//! Block-sparse attention, in which an indexer chooses the blocks of keys that each query attends to.
//!
//! Block `j` of a sequence is its positions `j × block_size..(j + 1) × block_size`. A query scores the blocks that are
//! complete at its position, by the sum over the indexer's heads of `relu(query · key)`. It attends to the best of
//! them, and to the unfinished block up to its own position.

pub(crate) mod split;
pub(crate) mod workspace;

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use crate::{Heads, require, to_host};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockSparsity {
    /// The number of positions in a block.
    pub block_size: usize,
    /// The budget: the largest number of complete blocks that a query attends to.
    pub blocks: usize,
}

impl BlockSparsity {
    /// Returns the number of blocks that are complete at `position`.
    pub(crate) fn complete_blocks(self, position: usize) -> usize {
        (position + 1) / self.block_size
    }

    /// Returns the first position that has more complete blocks than the budget. Earlier queries attend to every key.
    pub fn first_sparse_position(self) -> usize {
        (self.blocks + 1) * self.block_size - 1
    }

    /// Whether the last of a sequence's `tokens` is past the budget.
    pub(crate) fn limits(self, tokens: usize) -> bool {
        tokens > self.first_sparse_position()
    }

    /// Returns the positions that a query at `position` attends to, in order. `selected` is its row of a selection.
    pub(crate) fn attended(self, selected: &[u32], position: usize) -> impl Iterator<Item = Range<usize>> {
        let complete = self.complete_blocks(position);
        let starts = selected.iter().take(complete).map(move |&block| block as usize * self.block_size);
        let tail = complete * self.block_size..position + 1;
        starts.map(move |start| start..start + self.block_size).chain([tail])
    }
}

/// The indexer's queries and keys.
#[derive(Clone)]
pub struct IndexerInput {
    /// `[tokens, heads × size]`
    pub query: Tensor,
    /// `[tokens, size]`. A block's key is the row of its last token, and the other rows are never read.
    pub key: Tensor,
    pub sparsity: BlockSparsity,
}

impl IndexerInput {
    /// Checks that the shapes agree and that there are this many queries. Returns the indexer's heads.
    pub(crate) fn heads(&self, queries: usize) -> Result<Heads> {
        let (rows, width) = self.query.dims2()?;
        let size = self.key.dims2()?.1;
        require!(rows == queries && size > 0 && width.is_multiple_of(size) && self.query.dtype() == self.key.dtype());
        require!(self.sparsity.block_size > 0 && self.sparsity.blocks > 0);
        Ok(Heads::new(width / size, 1, size))
    }
}

/// The blocks that each query attends to.
#[derive(Clone)]
pub struct BlockSelection {
    pub sparsity: BlockSparsity,
    /// `U32` `[rows, sparsity.blocks]`, ascending in each row. A query within the budget has `0, 1, 2, …`, of which
    /// only its complete blocks count.
    pub blocks: Tensor,
}

impl BlockSelection {
    /// Checks that the selection has this many rows, and that sparse attention supports the heads.
    pub(crate) fn check(&self, rows: usize, heads: Heads) -> Result<()> {
        require!(self.sparsity.block_size > 0 && self.sparsity.blocks > 0);
        require!(self.blocks.dims() == [rows, self.sparsity.blocks] && self.blocks.dtype() == DType::U32);
        require!(heads.window.is_none() && heads.soft_cap.is_none());
        Ok(())
    }

    pub(crate) fn to_rows(&self) -> Result<Vec<Vec<u32>>> {
        to_host(&self.blocks)?.to_vec2()
    }
}
