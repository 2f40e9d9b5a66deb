//! Tensor parallelism (Shoeybi et al. 2019, arXiv:1909.08053): some ranks split attention's heads, the feed-forward
//! layer and the vocabulary, and add up their results after each layer. It is verl's
//! `rollout.tensor_model_parallel_size`, and here it serves scoring and training too.
//!
//! With fewer heads than ranks, several ranks hold a copy of each.

use rlhf_core::{Cluster, Parallel, Param, Params, Plan, Plugin, Result};

use crate::group_size;

pub struct TensorParallel {
    size: usize,
}

impl Plugin for TensorParallel {
    const NAME: &str = "tensor_parallel";
    const ABOUT: &str = "Splits heads, feed-forward layers and the vocabulary over several ranks";
    const PARAMS: &[Param] = &[Param::new("size", "2", "the ranks that split each matrix")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { size: group_size(params)? })
    }
}

impl Parallel for TensorParallel {
    fn plan(&mut self, cluster: &Cluster, plan: &mut Plan) -> Result<()> {
        let size = self.size;
        let Cluster { ranks, query_heads, .. } = *cluster;
        if ranks == 1 {
            return Ok(());
        }
        if !ranks.is_multiple_of(size) {
            return Err(format!("its size of {size} must divide the {ranks} ranks").into());
        }
        // Otherwise every layer would wait for the rank with the most heads.
        if !query_heads.is_multiple_of(size) && !size.is_multiple_of(query_heads) {
            return Err(format!("its size of {size} must divide the model's {query_heads} attention heads").into());
        }
        plan.tensor_ranks = size;
        Ok(())
    }
}
