//! The indexer of Qwen4's sparse attention. It gives each token small queries, and each block of tokens one key, from
//! which the kernels select the blocks that a token attends to. Selecting has no gradient, so it is not trained.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{BlockSparsity, IndexerInput};

use crate::layers::convolution::Convolution;
use crate::layers::forward::Forward;
use crate::layers::norm::Norm;
use crate::layers::projection::{Projection, into_array};

pub(crate) struct Indexer {
    pub sparsity: BlockSparsity,
    /// Projects to the queries and the key.
    pub projection: Projection,
    /// Averages each key with those before it, so that a block's last token has the mean over the block.
    pub pooling: Convolution,
    pub query_norm: Norm,
    pub key_norm: Norm,
    pub query_rope: usize,
    /// Rotates a block's key by the position of its first token.
    pub key_rope: usize,
    /// The index of the cache of keys.
    pub cache: usize,
}

/// An indexer's queries and keys, and where the keys are cached.
pub(crate) struct IndexerOutput {
    pub input: IndexerInput,
    pub cache: usize,
}

impl Indexer {
    /// Returns `None` if every token is within the budget, so that attention is dense.
    pub fn forward(&self, pass: &mut impl Forward, x: &Tensor) -> Result<Option<IndexerOutput>> {
        let BlockSparsity { block_size, blocks } = self.sparsity;
        if pass.longest_context().is_some_and(|tokens| tokens / block_size <= blocks) {
            return Ok(None);
        }
        let [query, key] = into_array(pass.project(&self.projection, x)?)?;
        let query = pass.contiguous(&query)?;
        let query = pass.norm(Some(&self.query_norm), &query, None)?;
        pass.rotate(&query, self.query_rope)?;
        let key = pass.contiguous(&key)?;
        let pooled = self.pooling.forward(pass, &key)?;
        let key = pass.norm(Some(&self.key_norm), &pooled, None)?;
        pass.rotate(&key, self.key_rope)?;
        Ok(Some(IndexerOutput { input: IndexerInput { query, key, sparsity: self.sparsity }, cache: self.cache }))
    }
}
