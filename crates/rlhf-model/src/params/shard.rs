//! How a rank's slice of a tensor is sharded: flattened, padded with zeros, and cut into equal shards.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_core::Sharded;
use rlhf_dist::{Group, Transfer};

/// The ranks that compute with one slice.
#[derive(Clone, Copy)]
pub(crate) struct Sharding {
    pub sharded: Sharded,
    /// Those that share one copy of what is sharded.
    pub shards: Group,
    /// Those that hold the same shards.
    pub replicas: Group,
}

impl Default for Sharding {
    fn default() -> Self {
        Self { sharded: Sharded::Nothing, shards: Group::default(), replicas: Group::default() }
    }
}

impl Sharding {
    pub fn divides(&self, what: Sharded) -> bool {
        self.shards.size() > 1 && self.sharded >= what
    }

    pub fn shard_length(&self, shape: &[usize]) -> usize {
        shape.iter().product::<usize>().div_ceil(self.shards.size())
    }

    /// What this rank holds of a slice that is `what`: its shard, or all of it.
    pub fn part(&self, what: Sharded, slice: Tensor) -> Result<Tensor> {
        if !self.divides(what) {
            return Ok(slice);
        }
        let length = self.shard_length(slice.dims());
        let flat = slice.flatten_all()?;
        let start = (self.shards.rank() * length).min(flat.elem_count());
        Ok(match length.min(flat.elem_count() - start) {
            0 => Tensor::zeros(length, flat.dtype(), flat.device())?,
            // A view would keep the whole alive.
            real => flat.narrow(0, start, real)?.force_contiguous()?.pad_with_zeros(0, 0, length - real)?,
        })
    }
}

/// The slice whose shards were gathered.
pub(crate) fn assemble(gathering: Transfer, shape: &[usize]) -> Result<Tensor> {
    Ok(gathering.wait()?.narrow(0, 0, shape.iter().product())?.reshape(shape)?)
}
