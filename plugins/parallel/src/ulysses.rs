//! Ulysses sequence parallelism (Jacobs et al. 2023, arXiv:2309.14509); verl's `ulysses_sequence_parallel_size`.
//!
//! The ranks of a group split each micro-batch's tokens. Around attention, an all-to-all gives each rank all the tokens
//! for some of the heads. Unlike in verl, the size need not divide the number of heads.

use rlhf_core::{Cluster, Parallel, Param, Params, Plan, Plugin, Result};

use crate::shared::GroupSize;

pub struct Ulysses {
    size: GroupSize,
}

impl Plugin for Ulysses {
    const NAME: &str = "ulysses";
    const ABOUT: &str = "Sequence parallelism: splits each micro-batch's tokens over several ranks";
    const PARAMS: &[Param] = &[Param::new("size", "2", "the number of ranks that split a micro-batch")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { size: GroupSize::parse(params)? })
    }
}

impl Parallel for Ulysses {
    fn plan(&mut self, cluster: &Cluster, plan: &mut Plan) -> Result<()> {
        let Some(size) = self.size.for_cluster(cluster)? else { return Ok(()) };
        let query_heads = cluster.query_heads;
        if size > query_heads {
            return Err(format!("its size of {size} must be at most the {query_heads} heads of the model").into());
        }
        plan.sequence_ranks = size;
        Ok(())
    }
}
