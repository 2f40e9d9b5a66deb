//! Expert parallelism (Lepikhin et al. 2020, arXiv:2006.16668): some ranks each hold a share of every layer's experts,
//! and send each token to the ranks of the experts that it chose. No token is dropped. It is Megatron's
//! `expert_model_parallel_size`.

use rlhf_core::{Cluster, Parallel, Param, Params, Plan, Plugin, Result};

use crate::group_size;

pub struct ExpertParallel {
    size: usize,
}

impl Plugin for ExpertParallel {
    const NAME: &str = "expert_parallel";
    const ABOUT: &str = "Spreads each layer's experts over several ranks, and sends tokens to them";
    const PARAMS: &[Param] = &[Param::new("size", "2", "the ranks that share out a layer's experts")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { size: group_size(params)? })
    }
}

impl Parallel for ExpertParallel {
    fn plan(&mut self, cluster: &Cluster, plan: &mut Plan) -> Result<()> {
        let size = self.size;
        let Cluster { ranks, experts, .. } = *cluster;
        if ranks == 1 {
            return Ok(());
        }
        if !ranks.is_multiple_of(size) {
            return Err(format!("its size of {size} must divide the {ranks} ranks").into());
        }
        if !experts.is_multiple_of(size) {
            return Err(format!("its size of {size} must divide the {experts} experts of a layer").into());
        }
        plan.expert_ranks = size;
        Ok(())
    }
}
