//! The parameters and checks that several strategies have in common.

use rlhf_core::{Cluster, Param, Params, Result};

pub const REDUCE_DTYPE: Param = Param::new(
    "reduce_dtype",
    "float32",
    "the dtype in which gradients are sent between ranks: float32, or bfloat16 to halve the traffic",
);

/// Parses [`REDUCE_DTYPE`].
pub fn reduces_in_bfloat16(params: &Params) -> Result<bool> {
    match &*params.get::<String>("reduce_dtype")? {
        "float32" | "fp32" => Ok(false),
        "bfloat16" | "bf16" => Ok(true),
        other => Err(format!("`reduce_dtype` must be float32 or bfloat16, not {other}").into()),
    }
}

/// The `size` parameter of a strategy: the number of ranks in each of its process groups.
#[derive(Clone, Copy)]
pub struct GroupSize(usize);

impl GroupSize {
    pub fn parse(params: &Params) -> Result<Self> {
        let size = params.number("size", "a whole number, 1 or more", |size| size >= 1.0 && size.fract() == 0.0)?;
        Ok(Self(size as usize))
    }

    /// Returns the size, which must divide the world size. On a single rank it returns `None` and the strategy does
    /// nothing, so that a config written for a cluster also runs on one device.
    pub fn for_cluster(self, cluster: &Cluster) -> Result<Option<usize>> {
        let Self(size) = self;
        let world_size = cluster.ranks;
        if world_size == 1 {
            return Ok(None);
        }
        if !world_size.is_multiple_of(size) {
            return Err(format!("its size of {size} must divide the {world_size} ranks").into());
        }
        Ok(Some(size))
    }
}
