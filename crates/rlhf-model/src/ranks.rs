//! How ranks are grouped under a plan.
//!
//! Consecutive ranks split each matrix. Those with the same place among these form a *column*, and within a column
//! ranks divide sequences, experts and shards as they would if there were no other.

use anyhow::Result;
use candle_core::Device;
use rlhf_core::{Plan, Sharded};
use rlhf_dist::Group;

use crate::params::shard::Sharding;

/// A plan, and this rank's groups under it. By default, one rank alone.
#[derive(Clone, Copy, Default)]
pub struct Ranks {
    pub plan: Plan,
    pub world: Group,
    /// Those that split each matrix. They sample together.
    pub tensor: Group,
    /// One of each such group.
    pub column: Group,
    /// Those that divide each pass's tokens. With their tensor groups they are one *worker*.
    pub sequence: Group,
    /// One of each worker.
    pub workers: Group,
    /// Those that hold a layer's experts between them.
    pub(crate) experts: Group,
    /// Those that may need each other in every pass, though each has work of its own.
    pub(crate) lockstep: Group,
    /// Of experts that are spread, and of all other parameters.
    pub(crate) of_experts: Sharding,
    pub(crate) dense: Sharding,
}

impl Ranks {
    pub fn new(world: Group, plan: Plan, device: &Device) -> Result<Self> {
        let Plan { tensor_ranks, sequence_ranks, expert_ranks, sharded, .. } = plan;
        let rank = world.rank();
        let ranks = world.size();
        // Of the `span` consecutive ranks that this one is among, every `stride`-th.
        let among = |span: usize, stride: usize| match span / stride {
            1 => Ok(Group::default()),
            size if size == ranks => Ok(world),
            _ => world.split(rank / span * stride + rank % stride),
        };
        let copy = if sharded == Sharded::Nothing { tensor_ranks } else { plan.shard_ranks };
        let sharding = |stride: usize| {
            let copy = copy.max(stride);
            anyhow::Ok(Sharding {
                sharded,
                shards: among(copy, stride)?.on(device)?,
                replicas: among(ranks, copy)?.on(device)?,
            })
        };
        let dense = sharding(tensor_ranks)?;
        let spread = tensor_ranks * expert_ranks;
        Ok(Self {
            plan,
            world,
            tensor: among(tensor_ranks, 1)?.on(device)?,
            column: among(ranks, tensor_ranks)?,
            sequence: among(tensor_ranks * sequence_ranks, tensor_ranks)?.on(device)?,
            workers: among(ranks, tensor_ranks * sequence_ranks)?,
            experts: among(spread, tensor_ranks)?.on(device)?,
            lockstep: among(copy.max(spread), tensor_ranks)?,
            of_experts: if expert_ranks > 1 { sharding(spread)? } else { dense },
            dense,
        })
    }

    pub fn division(&self) -> Division {
        let [tensor, experts] = [self.tensor, self.experts].map(|it| Share { rank: it.rank(), ranks: it.size() });
        Division { tensor, experts }
    }
}

/// Which part of a model a rank computes with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Division {
    pub(crate) tensor: Share,
    pub(crate) experts: Share,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Share {
    pub rank: usize,
    pub ranks: usize,
}

impl Division {
    pub(crate) const WHOLE: Self = Self { tensor: Share { rank: 0, ranks: 1 }, experts: Share { rank: 0, ranks: 1 } };

    /// That of the first rank, which is as large as any.
    pub fn first(plan: &Plan) -> Self {
        let [tensor, experts] = [plan.tensor_ranks, plan.expert_ranks].map(|ranks| Share { rank: 0, ranks });
        Self { tensor, experts }
    }
}
