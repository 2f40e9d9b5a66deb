//! A plan on some machines: which ranks form each group, and what share of a model one of them holds.

use anyhow::Result;
use rlhf_core::{Plan, Sharded};
use rlhf_model::{Bytes, Config, Division, Footprint};

use crate::plan::machines::Machines;

#[derive(Clone, Copy)]
pub struct Layout {
    pub machines: Machines,
    pub plan: Plan,
}

/// So many ranks, each so far from the next.
#[derive(Clone, Copy)]
pub struct Group {
    pub size: usize,
    pub stride: usize,
}

/// The ranks that share one copy of some slices, and those that hold the same shards.
#[derive(Clone, Copy)]
pub struct Sharding {
    pub shards: Group,
    pub replicas: Group,
}

impl Layout {
    /// As the rank with the largest part sees it.
    pub fn divide(self, config: &Config) -> Result<Config> {
        config.divided(Division::first(&self.plan))
    }

    pub fn tensor(self) -> Group {
        Group { size: self.plan.tensor_ranks, stride: 1 }
    }

    pub fn sequence(self) -> Group {
        Group { size: self.plan.sequence_ranks, stride: self.plan.tensor_ranks }
    }

    pub fn experts(self) -> Group {
        Group { size: self.plan.expert_ranks, stride: self.plan.tensor_ranks }
    }

    /// One rank of each group that samples together.
    pub fn column(self) -> Group {
        self.every(self.plan.tensor_ranks)
    }

    /// One rank of each group that makes passes together.
    pub fn workers(self) -> Group {
        self.every(self.plan.tensor_ranks * self.plan.sequence_ranks)
    }

    fn every(self, stride: usize) -> Group {
        Group { size: self.machines.ranks / stride, stride }
    }

    /// Of most parameters, and of the experts that are spread.
    pub fn shardings(self) -> [Sharding; 2] {
        let Plan { tensor_ranks, expert_ranks, shard_ranks, .. } = self.plan;
        [tensor_ranks, tensor_ranks * expert_ranks].map(|stride| {
            let copy = shard_ranks.max(stride);
            Sharding { shards: Group { size: copy / stride, stride }, replicas: self.every(copy) }
        })
    }

    /// Some bytes of a rank's slices, for each of those.
    pub fn by_sharding(self, footprint: &Footprint, field: impl Fn(Bytes) -> u64) -> [(Sharding, u64); 2] {
        let [dense, spread] = self.shardings();
        let of_experts = field(footprint.spread);
        [(dense, field(footprint.all) - of_experts), (spread, of_experts)]
    }

    /// What a rank holds of them, if they are `what`.
    pub fn held(self, footprint: &Footprint, what: Sharded, field: impl Fn(Bytes) -> u64) -> u64 {
        let part =
            |(it, bytes): (Sharding, u64)| bytes / if self.plan.sharded >= what { it.shards.size as u64 } else { 1 };
        self.by_sharding(footprint, field).map(part).iter().sum()
    }

    /// Of a group's ranks, those on one node.
    pub fn on_a_node(self, Group { size, stride }: Group) -> usize {
        (self.machines.ranks_per_node / stride).clamp(1, size)
    }

    pub fn shards_span_nodes(self) -> bool {
        self.plan.sharded >= Sharded::Gradients && !self.machines.ranks_per_node.is_multiple_of(self.plan.shard_ranks)
    }
}
