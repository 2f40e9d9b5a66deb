//! Expert parallelism (Lepikhin et al. 2020, arXiv:2006.16668); Megatron's `expert_model_parallel_size`.
//!
//! Each rank of a group holds some of every MoE layer's experts, and each token is dispatched to the ranks that hold
//! its chosen experts. No token is dropped.

use rlhf_core::{Cluster, Parallel, Param, Params, Plan, Plugin, Result};

use crate::shared::GroupSize;

pub struct ExpertParallel {
    size: GroupSize,
}

impl Plugin for ExpertParallel {
    const NAME: &str = "expert_parallel";
    const ABOUT: &str = "Expert parallelism: divides each MoE layer's experts among several ranks";
    const PARAMS: &[Param] = &[Param::new("size", "2", "the number of ranks that divide a layer's experts")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { size: GroupSize::parse(params)? })
    }
}

impl Parallel for ExpertParallel {
    fn plan(&mut self, cluster: &Cluster, plan: &mut Plan) -> Result<()> {
        let Some(size) = self.size.for_cluster(cluster)? else { return Ok(()) };
        let experts = cluster.experts;
        if !experts.is_multiple_of(size) {
            return Err(format!("its size of {size} must divide the {experts} experts of a layer").into());
        }
        plan.expert_ranks = size;
        Ok(())
    }
}
