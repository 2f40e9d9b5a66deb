//! Fully sharded data parallelism (Zhao et al. 2023, arXiv:2304.11277), with ZeRO's lighter stages (Rajbhandari et al.
//! 2019, arXiv:1910.02054). It is verl's `strategy=fsdp` or `fsdp2`, with its `fsdp_size` and `forward_prefetch`.

use rlhf_core::{Cluster, Parallel, Param, Params, Plan, Plugin, Result, Sharded};

use crate::shared::{REDUCE_DTYPE, reduces_in_bfloat16};

pub struct Fsdp {
    sharded: Sharded,
    shard_group: ShardGroup,
    prefetch: bool,
    /// `None` stands for `auto`.
    gather_for_sampling: Option<bool>,
    bfloat16_gradients: bool,
}

/// The ranks that share one sharded copy of the model.
enum ShardGroup {
    World,
    Node,
    Ranks(usize),
}

impl Plugin for Fsdp {
    const NAME: &str = "fsdp";
    const ABOUT: &str = "Shards optimizer state, gradients and parameters over the ranks";
    const ALIASES: &[&str] = &["fsdp2"];
    const PARAMS: &[Param] = &[
        Param::new(
            "shard",
            "parameters",
            "what to shard: optimizer (ZeRO-1), gradients (ZeRO-2) or parameters (ZeRO-3)",
        ),
        Param::new("size", "-1", "how many ranks share one sharded copy of the model: a number, node, or -1 for all"),
        Param::new("prefetch", "false", "all-gather the next block's weights while computing the current block"),
        Param::new(
            "gather_for_sampling",
            "auto",
            "all-gather the weights once for each rollout instead of for each token; auto does so with tensor or \
             expert parallelism, or if the weights take at most a quarter of memory",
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
        let shard_group = match &*params.get::<String>("size")? {
            "node" => ShardGroup::Node,
            _ => match params.get::<isize>("size")? {
                ..=0 => ShardGroup::World,
                size => ShardGroup::Ranks(size as usize),
            },
        };
        let prefetch = params.get("prefetch")?;
        let bfloat16_gradients = reduces_in_bfloat16(params)?;
        let gather_for_sampling = match &*params.get::<String>("gather_for_sampling")? {
            "auto" => None,
            _ => Some(params.get("gather_for_sampling")?),
        };
        Ok(Self { sharded, shard_group, prefetch, gather_for_sampling, bfloat16_gradients })
    }
}

impl Parallel for Fsdp {
    fn plan(&mut self, cluster: &Cluster, plan: &mut Plan) -> Result<()> {
        plan.shard_ranks = match self.shard_group {
            ShardGroup::World => cluster.ranks,
            ShardGroup::Node => cluster.ranks_per_node,
            // As in verl, a size above the world size means all ranks.
            ShardGroup::Ranks(size) => size.min(cluster.ranks),
        };
        plan.sharded = self.sharded;
        plan.prefetch = self.prefetch;
        let model_is_small = cluster.block_bytes.iter().sum::<u64>() <= cluster.memory_bytes / 4;
        let model_is_partitioned = plan.tensor_ranks > 1 || plan.expert_ranks > 1;
        plan.gather_for_sampling = self.gather_for_sampling.unwrap_or(model_is_small || model_is_partitioned);
        plan.bfloat16_gradients |= self.bfloat16_gradients;
        Ok(())
    }
}
