//! The ranks of a job, how its parallelism plan groups them, and what share of a model one rank holds.

use anyhow::{Result, bail};
use rlhf_core::{Plan, Sharded};
use rlhf_model::{
    Footprint, GroupShape, Hardware, ModelConfig, ModelPartition, RankLayout, ShardingShape, WeightBytes,
};

/// A real cluster, or one that is described to `rlhf plan`.
#[derive(Clone, Copy)]
pub struct Topology {
    pub world_size: usize,
    pub ranks_per_node: usize,
    /// The bytes that each rank may use, on its GPU if it has one.
    pub memory: u64,
    pub hardware: Hardware,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub topology: Topology,
    pub plan: Plan,
}

/// Parameters that are sharded over the same ranks, as one rank has them before sharding.
#[derive(Clone, Copy)]
pub(crate) struct ParameterGroup {
    pub sharding: ShardingShape,
    pub bytes: u64,
    /// The part of `bytes` that lies outside the transformer blocks: the embedding and the head.
    pub outer_bytes: u64,
}

impl Layout {
    pub fn hardware(self) -> Hardware {
        self.topology.hardware
    }

    pub fn is_gpu(self) -> bool {
        self.hardware().is_gpu()
    }

    pub(crate) fn groups(self) -> RankLayout {
        RankLayout { plan: self.plan, world_size: self.topology.world_size }
    }

    /// Returns the part of a model that the first rank computes. No other rank's part is larger.
    pub(crate) fn partition(self, config: &ModelConfig) -> Result<ModelConfig> {
        config.partitioned(ModelPartition::first(&self.plan))
    }

    /// Splits some of a rank's bytes into the dense parameters' and the expert-parallel ones'. `select` picks which
    /// bytes to count.
    pub(crate) fn parameter_groups(
        self,
        footprint: &Footprint,
        select: impl Fn(WeightBytes) -> u64,
    ) -> [ParameterGroup; 2] {
        let expert_bytes = select(footprint.expert_parallel);
        let dense = ParameterGroup {
            sharding: self.groups().dense_sharding(),
            bytes: select(footprint.all) - expert_bytes,
            outer_bytes: select(footprint.outer),
        };
        [dense, ParameterGroup { sharding: self.groups().expert_sharding(), bytes: expert_bytes, outer_bytes: 0 }]
    }

    /// Returns the selected bytes that one rank holds, if they are sharded from the ZeRO stage `sharded_from` on.
    pub(crate) fn bytes_per_rank(
        self,
        footprint: &Footprint,
        sharded_from: Sharded,
        select: impl Fn(WeightBytes) -> u64,
    ) -> u64 {
        let is_sharded = self.plan.sharded >= sharded_from;
        let own_bytes = |group: ParameterGroup| {
            if is_sharded { group.bytes / group.sharding.shards.size() as u64 } else { group.bytes }
        };
        self.parameter_groups(footprint, select).map(own_bytes).iter().sum()
    }

    /// Returns how many of a process group's ranks are on one node.
    pub(crate) fn ranks_on_one_node(self, group: GroupShape) -> usize {
        (self.topology.ranks_per_node / group.stride).clamp(1, group.size())
    }

    pub(crate) fn shards_span_nodes(self) -> bool {
        self.plan.sharded >= Sharded::Gradients && !self.topology.ranks_per_node.is_multiple_of(self.plan.shard_ranks)
    }

    /// Refuses a layout in which asynchronous rollouts would use NCCL from two threads of one process. NCCL needs every
    /// rank to launch its collectives in the same order, and can otherwise deadlock.
    pub(crate) fn check_lag(self, lag: usize, actor: &ModelConfig) -> Result<()> {
        if lag == 0 || !self.is_gpu() {
            return Ok(());
        }
        let conflict = if self.plan.tensor_ranks > 1 {
            "tensor_parallel"
        } else if self.plan.expert_ranks > 1 && actor.routers > 0 {
            "expert_parallel"
        } else if self.plan.sharded == Sharded::Parameters && !self.plan.gather_for_sampling {
            "fsdp while its gather_for_sampling is false, as it is by default for a large model"
        } else {
            return Ok(());
        };
        bail!(
            "on GPUs, rollout.lag={lag} cannot be combined with {conflict}: the sampler and the trainer would use \
             NCCL at the same time, which can deadlock. Set rollout.lag=0, or use only ddp, ulysses and \
             fsdp:gather_for_sampling=true, under which each GPU samples from a whole copy of the model"
        )
    }

    /// Returns the start-up line that says how the ranks are used.
    pub fn describe(self, actor: &ModelConfig) -> String {
        let plan = self.plan;
        let mut parts =
            vec![format!("ranks: {}, {} to a node", self.topology.world_size, self.topology.ranks_per_node)];
        for (name, size) in
            [("tensor", plan.tensor_ranks), ("sequence", plan.sequence_ranks), ("expert", plan.expert_ranks)]
        {
            if size > 1 {
                parts.push(format!("{name} parallel size {size}"));
            }
        }
        if plan.expert_ranks > 1 && actor.experts == 0 {
            parts.push("the actor has no experts".into());
        }
        let sharded_state = match plan.sharded {
            Sharded::Nothing => None,
            Sharded::Optimizer => Some("optimizer states (ZeRO-1)"),
            Sharded::Gradients => Some("gradients and optimizer states (ZeRO-2)"),
            _ => Some("weights, gradients and optimizer states (ZeRO-3)"),
        };
        if let Some(state) = sharded_state {
            parts.push(format!("{state} are sharded over {} ranks", plan.shard_ranks));
        } else if plan.tensor_ranks * plan.expert_ranks == 1 {
            parts.push("each holds a full copy of every model".into());
        }
        if plan.bfloat16_gradients {
            parts.push("gradients are reduced in bfloat16".into());
        }
        parts.join("; ")
    }
}
