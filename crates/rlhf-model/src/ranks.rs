//! The process groups that a parallelism plan forms.
//!
//! Consecutive ranks form a tensor-parallel group. The ranks with the same index in their tensor-parallel groups form a
//! data-parallel group, within which sequence parallelism, expert parallelism and sharding divide the work.
//! [`RankLayout`] is the arithmetic alone, and [`Ranks`] holds the communicators that one rank creates from it.

use anyhow::Result;
use candle_core::Device;
use rlhf_core::{Plan, Sharded};
use rlhf_dist::ProcessGroup;

use crate::params::shard::Sharding;

/// The shape of one kind of process group. The world is cut into blocks of `span` consecutive ranks, and every
/// `stride`-th rank of a block belongs to the same group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupShape {
    pub span: usize,
    pub stride: usize,
}

impl GroupShape {
    /// The number of ranks in each group.
    pub fn size(self) -> usize {
        self.span / self.stride
    }

    /// The index of the group that `rank` belongs to, which is its color in a communicator split.
    fn color(self, rank: usize) -> usize {
        rank / self.span * self.stride + rank % self.stride
    }

    /// Creates this rank's group. It is collective over `world`.
    fn create(self, world: ProcessGroup) -> Result<ProcessGroup> {
        match self.size() {
            1 => Ok(ProcessGroup::default()),
            size if size == world.size() => Ok(world),
            _ => world.split(self.color(world.rank())),
        }
    }
}

/// The two groups of hybrid sharding (HSDP).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShardingShape {
    /// The ranks that hold one copy of a parameter between them.
    pub shards: GroupShape,
    /// The ranks that hold the same shard.
    pub replicas: GroupShape,
}

/// The shape of each process group under a plan. It needs no communicator, so it also describes a planned job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RankLayout {
    pub plan: Plan,
    pub world_size: usize,
}

impl RankLayout {
    /// The tensor-parallel group.
    pub fn tensor(self) -> GroupShape {
        GroupShape { span: self.plan.tensor_ranks, stride: 1 }
    }

    /// The data-parallel group for sampling: one rank from each tensor-parallel group.
    pub fn data_parallel(self) -> GroupShape {
        GroupShape { span: self.world_size, stride: self.plan.tensor_ranks }
    }

    /// The sequence-parallel group, whose ranks divide each micro-batch's tokens.
    pub fn sequence(self) -> GroupShape {
        GroupShape { span: self.plan.tensor_ranks * self.plan.sequence_ranks, stride: self.plan.tensor_ranks }
    }

    /// The data-parallel group for training: one rank from each worker. A worker is the set of ranks that run the same
    /// micro-batch, under tensor and sequence parallelism.
    pub fn workers(self) -> GroupShape {
        GroupShape { span: self.world_size, stride: self.sequence().span }
    }

    /// The expert-parallel group, whose ranks hold a layer's experts between them.
    pub fn experts(self) -> GroupShape {
        GroupShape { span: self.plan.tensor_ranks * self.plan.expert_ranks, stride: self.plan.tensor_ranks }
    }

    /// How parameters are sharded, except for experts under expert parallelism.
    pub fn dense_sharding(self) -> ShardingShape {
        self.sharding(self.plan.tensor_ranks)
    }

    /// How experts are sharded under expert parallelism. Without it, this equals [`Self::dense_sharding`].
    pub fn expert_sharding(self) -> ShardingShape {
        self.sharding(self.experts().span)
    }

    /// The ranks that have different data but may need each other's shards or experts in every forward pass.
    fn lockstep(self) -> GroupShape {
        GroupShape { span: self.ranks_per_copy().max(self.experts().span), stride: self.plan.tensor_ranks }
    }

    /// The number of consecutive ranks that hold one copy of the dense parameters.
    fn ranks_per_copy(self) -> usize {
        if self.plan.sharded == Sharded::Nothing { self.plan.tensor_ranks } else { self.plan.shard_ranks }
    }

    /// The sharding of a parameter that is already partitioned across `partitions` consecutive ranks.
    fn sharding(self, partitions: usize) -> ShardingShape {
        let ranks_per_copy = self.ranks_per_copy().max(partitions);
        ShardingShape {
            shards: GroupShape { span: ranks_per_copy, stride: partitions },
            replicas: GroupShape { span: self.world_size, stride: ranks_per_copy },
        }
    }
}

/// A plan, and this rank's process groups under it. The default is a single rank.
#[derive(Clone, Copy, Default)]
pub struct Ranks {
    pub plan: Plan,
    pub world: ProcessGroup,
    /// The tensor-parallel group. Its ranks sample together.
    pub tensor: ProcessGroup,
    /// The data-parallel group for sampling: one rank from each tensor-parallel group.
    pub data_parallel: ProcessGroup,
    /// The sequence-parallel group. Its ranks and their tensor-parallel groups make up one *worker*.
    pub sequence: ProcessGroup,
    /// The data-parallel group for training: one rank from each worker.
    pub workers: ProcessGroup,
    /// The expert-parallel group.
    pub(crate) experts: ProcessGroup,
    /// The ranks that have different data but may need each other's shards or experts in every forward pass.
    pub(crate) lockstep: ProcessGroup,
    /// How experts are sharded under expert parallelism.
    pub(crate) expert_sharding: Sharding,
    /// How all other parameters are sharded.
    pub(crate) dense_sharding: Sharding,
}

impl Ranks {
    /// Creates the process groups. It is collective over `world`.
    pub fn new(world: ProcessGroup, plan: Plan, device: &Device) -> Result<Self> {
        let layout = RankLayout { plan, world_size: world.size() };
        let device_group = |shape: GroupShape| shape.create(world)?.with_device(device);
        let sharding = |shape: ShardingShape| {
            anyhow::Ok(Sharding {
                sharded: plan.sharded,
                shards: device_group(shape.shards)?,
                replicas: device_group(shape.replicas)?,
            })
        };
        let dense = sharding(layout.dense_sharding())?;
        Ok(Self {
            plan,
            world,
            tensor: device_group(layout.tensor())?,
            data_parallel: layout.data_parallel().create(world)?,
            sequence: device_group(layout.sequence())?,
            workers: layout.workers().create(world)?,
            experts: device_group(layout.experts())?,
            lockstep: layout.lockstep().create(world)?,
            expert_sharding: if plan.expert_ranks > 1 { sharding(layout.expert_sharding())? } else { dense },
            dense_sharding: dense,
        })
    }

    /// The partition of a model that this rank computes with.
    pub fn partition(&self) -> ModelPartition {
        ModelPartition {
            tensor: GroupRank { rank: self.tensor.rank(), ranks: self.tensor.size() },
            experts: GroupRank { rank: self.experts.rank(), ranks: self.experts.size() },
        }
    }
}

/// Identifies a rank's partition of a model under tensor and expert parallelism.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ModelPartition {
    pub(crate) tensor: GroupRank,
    pub(crate) experts: GroupRank,
}

/// A rank's index in a process group, and the size of that group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GroupRank {
    pub rank: usize,
    pub ranks: usize,
}

impl ModelPartition {
    /// The whole model on one rank.
    pub(crate) const WHOLE: Self =
        Self { tensor: GroupRank { rank: 0, ranks: 1 }, experts: GroupRank { rank: 0, ranks: 1 } };

    /// The partition of rank 0, which is at least as large as any other.
    pub fn first(plan: &Plan) -> Self {
        Self {
            tensor: GroupRank { rank: 0, ranks: plan.tensor_ranks },
            experts: GroupRank { rank: 0, ranks: plan.expert_ranks },
        }
    }
}
