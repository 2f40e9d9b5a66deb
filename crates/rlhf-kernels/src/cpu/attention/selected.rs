//! Lists the keys that the queries past the budget of block-sparse attention attend to.
//!
//! Tokens select different blocks, so a batch of queries is one token's heads that share a KV head. It attends to its
//! list of keys as if they were a whole sequence, which lets the dense kernels' tasks do the work.

use candle_core::Result;

use super::batch::QueryBatch;
use crate::{BlockSelection, BlockSparsity, Heads, PageTables, Qkv, require};

pub struct SelectedKeys<'a> {
    pages: &'a PageTables<'a>,
    sparsity: BlockSparsity,
    /// `[rows, sparsity.blocks]`
    blocks: Vec<u32>,
    /// The rows past the budget.
    rows: Vec<usize>,
}

impl<'a> SelectedKeys<'a> {
    /// `pages` has a sequence for each query of `input`.
    pub fn new(input: &Qkv, heads: Heads, selection: &BlockSelection, pages: &'a PageTables) -> Result<Self> {
        require!(input.queries(heads)? == pages.sequences());
        selection.check(pages.sequences(), heads)?;
        let sparsity = selection.sparsity;
        let rows = (0..pages.sequences()).filter(|&row| sparsity.limits(pages.tokens(row))).collect();
        let keys = Self { pages, sparsity, blocks: selection.blocks.flatten_all()?.to_vec1()?, rows };
        for &row in &keys.rows {
            let selected = keys.selected(row);
            require!(selected.is_sorted_by(|a, b| a < b));
            require!((selected[selected.len() - 1] as usize) < sparsity.scored_blocks(pages.tokens(row)));
        }
        Ok(keys)
    }

    fn selected(&self, row: usize) -> &[u32] {
        &self.blocks[row * self.sparsity.blocks..][..self.sparsity.blocks]
    }

    pub fn batches(&self, heads: Heads) -> usize {
        self.rows.len() * heads.key
    }

    /// Returns one of the batches, in which the KV heads take turns.
    pub fn batch(&self, heads: Heads, index: usize) -> QueryBatch {
        let row = self.rows[index / heads.key];
        let key_head = index % heads.key;
        let mut key_indices = Vec::with_capacity(self.sparsity.first_sparse_position());
        for positions in self.sparsity.attended(self.selected(row), self.pages.tokens(row) - 1) {
            key_indices.extend(positions.map(|position| self.pages.slot(row, position) * heads.key + key_head));
        }
        let group_size = heads.queries_per_kv_head();
        let first_head = row * heads.query + key_head * group_size;
        QueryBatch::unmasked((first_head..first_head + group_size).collect(), key_indices)
    }
}
