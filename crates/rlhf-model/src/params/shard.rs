//! How ranks are grouped, and how a tensor is divided among them: flattened, padded with zeros, and cut into equal
//! shards.

use anyhow::Result;
use candle_core::{Device, Tensor};
use rlhf_core::{Plan, Sharded};
use rlhf_dist::{Group, Transfer};

/// A plan, and this rank's groups under it. By default, one rank alone.
#[derive(Clone, Copy, Default)]
pub struct Ranks {
    pub plan: Plan,
    pub world: Group,
    /// Those that share one copy of what is sharded.
    pub shards: Group,
    /// Those that hold the same shards.
    pub replicas: Group,
    /// Those that divide each pass's tokens.
    pub sequence: Group,
}

impl Ranks {
    pub fn new(world: Group, plan: Plan, device: &Device) -> Result<Self> {
        let (rank, size) = (world.rank(), if plan.sharded == Sharded::Nothing { 1 } else { plan.shard_ranks });
        let split = |colour| world.split(colour)?.on(device);
        let (shards, replicas, sequence) =
            (split(rank / size)?, split(rank % size)?, split(rank / plan.sequence_ranks)?);
        Ok(Self { plan, world, shards, replicas, sequence })
    }

    pub(crate) fn divides(&self, what: Sharded) -> bool {
        self.shards.size() > 1 && self.plan.sharded >= what
    }

    pub(crate) fn shard_length(&self, shape: &[usize]) -> usize {
        shape.iter().product::<usize>().div_ceil(self.shards.size())
    }

    /// What this rank holds of a tensor that is `what`: its shard, or all of it.
    pub(crate) fn part(&self, what: Sharded, whole: Tensor) -> Result<Tensor> {
        if !self.divides(what) {
            return Ok(whole);
        }
        let (length, flat) = (self.shard_length(whole.dims()), whole.flatten_all()?);
        let start = (self.shards.rank() * length).min(flat.elem_count());
        Ok(match length.min(flat.elem_count() - start) {
            0 => Tensor::zeros(length, flat.dtype(), flat.device())?,
            // A view would keep the whole alive.
            real => flat.narrow(0, start, real)?.force_contiguous()?.pad_with_zeros(0, 0, length - real)?,
        })
    }
}

/// The tensor whose shards were gathered.
pub(crate) fn assemble(gathering: Transfer, shape: &[usize]) -> Result<Tensor> {
    Ok(gathering.wait()?.narrow(0, 0, shape.iter().product())?.reshape(shape)?)
}
