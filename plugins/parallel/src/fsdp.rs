//! Fully sharded data parallelism (Zhao et al. 2023, arXiv:2304.11277), with ZeRO's lighter stages (Rajbhandari et al.
//! 2019, arXiv:1910.02054). It is verl's `strategy=fsdp` or `fsdp2`, with its `fsdp_size` and `forward_prefetch`.

use rlhf_core::{Cluster, Parallel, Param, Params, Plan, Plugin, Result, Sharded};

use crate::{REDUCE_DTYPE, reduces_in_bfloat16};

pub struct Fsdp {
    sharded: Sharded,
    /// `None` for a node's ranks, and 0 for all.
    size: Option<usize>,
    prefetch: bool,
    gather_for_sampling: Option<bool>,
    bfloat16_gradients: bool,
}

impl Plugin for Fsdp {
    const NAME: &str = "fsdp";
    const ABOUT: &str = "Shards optimizer state, gradients and parameters over the ranks";
    const ALIASES: &[&str] = &["fsdp2"];
    const PARAMS: &[Param] = &[
        Param::new("shard", "parameters", "optimizer, gradients or parameters; each includes those before it"),
        Param::new(
            "size",
            "-1",
            "ranks that share one copy, which the others replicate: a number, node, or -1 for all",
        ),
        Param::new("prefetch", "false", "gather the next block while computing this one"),
        Param::new(
            "gather_for_sampling",
            "auto",
            "gather once a step, not once a token; auto if the model is split, or takes at most a quarter of memory",
        ),
        REDUCE_DTYPE,
    ];

    fn new(params: &Params) -> Result<Self> {
        let sharded = match &*params.get::<String>("shard")? {
            "optimizer" => Sharded::Optimizer,
            "gradients" => Sharded::Gradients,
            "parameters" => Sharded::Parameters,
            other => return Err(format!("`shard` must be optimizer, gradients or parameters, not {other}").into()),
        };
        let is = |name: &str, word: &str| params.get::<String>(name).is_ok_and(|value| value == word);
        Ok(Self {
            sharded,
            size: if is("size", "node") { None } else { Some(params.get::<isize>("size")?.max(0) as usize) },
            prefetch: params.get("prefetch")?,
            bfloat16_gradients: reduces_in_bfloat16(params)?,
            gather_for_sampling: if is("gather_for_sampling", "auto") {
                None
            } else {
                Some(params.get("gather_for_sampling")?)
            },
        })
    }
}

impl Parallel for Fsdp {
    fn plan(&mut self, cluster: &Cluster, plan: &mut Plan) -> Result<()> {
        plan.shard_ranks = match self.size {
            None => cluster.ranks_per_node,
            // As in verl, a size beyond the ranks means all of them.
            Some(size) if size == 0 || size > cluster.ranks => cluster.ranks,
            Some(size) => size,
        };
        let fits = cluster.block_bytes.iter().sum::<u64>() <= cluster.memory_bytes / 4;
        (plan.sharded, plan.prefetch) = (self.sharded, self.prefetch);
        plan.gather_for_sampling =
            self.gather_for_sampling.unwrap_or(fits || plan.tensor_ranks > 1 || plan.expert_ranks > 1);
        plan.bfloat16_gradients |= self.bfloat16_gradients;
        Ok(())
    }
}
