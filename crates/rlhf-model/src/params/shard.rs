//! FSDP and ZeRO sharding. A rank's partition of a tensor is flattened, padded with zeros, and cut into equal shards.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_core::Sharded;
use rlhf_dist::{PendingCollective, ProcessGroup};

/// How the data-parallel ranks that have the same partition divide it.
#[derive(Clone, Copy)]
pub(crate) struct Sharding {
    /// What is sharded, which is the ZeRO stage.
    pub sharded: Sharded,
    /// The ranks that together hold one copy of what is sharded.
    pub shards: ProcessGroup,
    /// The ranks that hold the same shard as this one.
    pub replicas: ProcessGroup,
}

impl Default for Sharding {
    fn default() -> Self {
        Self { sharded: Sharded::Nothing, shards: ProcessGroup::default(), replicas: ProcessGroup::default() }
    }
}

impl Sharding {
    /// Whether tensors of the kind `what` are sharded.
    pub fn is_sharded(&self, what: Sharded) -> bool {
        self.shards.size() > 1 && self.sharded >= what
    }

    pub fn shard_length(&self, shape: &[usize]) -> usize {
        shape.iter().product::<usize>().div_ceil(self.shards.size())
    }

    /// Returns this rank's shard of `partition`, or all of it if tensors of the kind `what` are not sharded.
    pub fn local_part(&self, what: Sharded, partition: Tensor) -> Result<Tensor> {
        if !self.is_sharded(what) {
            return Ok(partition);
        }
        let length = self.shard_length(partition.dims());
        let flat = partition.flatten_all()?;
        let start = (self.shards.rank() * length).min(flat.elem_count());
        let unpadded = length.min(flat.elem_count() - start);
        if unpadded == 0 {
            return Ok(Tensor::zeros(length, flat.dtype(), flat.device())?);
        }
        // The shard is copied, since a view would keep the whole partition alive.
        Ok(flat.narrow(0, start, unpadded)?.force_contiguous()?.pad_with_zeros(0, 0, length - unpadded)?)
    }
}

/// Waits for an all-gather of shards, and returns the partition without its padding.
pub(crate) fn assemble(gathering: PendingCollective, shape: &[usize]) -> Result<Tensor> {
    Ok(gathering.wait()?.narrow(0, 0, shape.iter().product())?.reshape(shape)?)
}
