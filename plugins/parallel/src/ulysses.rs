//! Sequence parallelism (Jacobs et al. 2023, arXiv:2309.14509): some ranks divide each pass's tokens among them, and
//! trade them for heads around attention. It is verl's `ulysses_sequence_parallel_size`.
//!
//! Unlike in verl, the size need not divide the heads.

use rlhf_core::{Cluster, Parallel, Param, Params, Plan, Plugin, Result};

use crate::group_size;

pub struct Ulysses {
    size: usize,
}

impl Plugin for Ulysses {
    const NAME: &str = "ulysses";
    const ABOUT: &str = "Splits each pass's tokens over several ranks";
    const PARAMS: &[Param] = &[Param::new("size", "2", "the ranks that share a pass")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { size: group_size(params)? })
    }
}

impl Parallel for Ulysses {
    fn plan(&mut self, cluster: &Cluster, plan: &mut Plan) -> Result<()> {
        let size = self.size;
        let Cluster { ranks, query_heads, .. } = *cluster;
        if ranks > 1 && (!ranks.is_multiple_of(size) || size > query_heads) {
            return Err(format!(
                "its size of {size} must divide the {ranks} ranks, and be at most the {query_heads} heads"
            )
            .into());
        }
        plan.sequence_ranks = size.min(ranks);
        Ok(())
    }
}
