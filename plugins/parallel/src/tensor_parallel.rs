//! Tensor parallelism (Shoeybi et al. 2019, arXiv:1909.08053); verl's `rollout.tensor_model_parallel_size`. Here it
//! applies to scoring and training as well as to rollouts.
//!
//! The ranks of a group partition the attention heads, the feed-forward layers and the vocabulary, and all-reduce their
//! results after each layer. If there are fewer heads than ranks, each head is replicated on several ranks.

use rlhf_core::{Cluster, Parallel, Param, Params, Plan, Plugin, Result};

use crate::shared::GroupSize;

pub struct TensorParallel {
    size: GroupSize,
}

impl Plugin for TensorParallel {
    const NAME: &str = "tensor_parallel";
    const ABOUT: &str = "Tensor parallelism: partitions attention heads, feed-forward layers and the vocabulary";
    const PARAMS: &[Param] = &[Param::new("size", "2", "the number of ranks that partition each weight matrix")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { size: GroupSize::parse(params)? })
    }
}

impl Parallel for TensorParallel {
    fn plan(&mut self, cluster: &Cluster, plan: &mut Plan) -> Result<()> {
        let Some(size) = self.size.for_cluster(cluster)? else { return Ok(()) };
        let query_heads = cluster.query_heads;
        // With an uneven partition, every layer would wait for the rank that has the most heads.
        if !query_heads.is_multiple_of(size) && !size.is_multiple_of(query_heads) {
            return Err(format!("its size of {size} must divide the model's {query_heads} attention heads").into());
        }
        plan.tensor_ranks = size;
        Ok(())
    }
}
