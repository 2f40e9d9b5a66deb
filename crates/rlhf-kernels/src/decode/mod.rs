//! A decoding step as data: a list of operations on tensors that stay in place, and a [`DecodeBatch`] with all that
//! changes from one token to the next. So a step allocates nothing, and a GPU can replay it as a graph.

mod batch;
pub(crate) mod composed;
mod recording;

use std::sync::Arc;

use candle_core::{D, Result, Tensor};

pub use batch::{Cache, DecodeBatch, DecodeRow, Download, PAGE, PendingTokens, Step, Token, slot};
pub use recording::{Graph, Recording};

use crate::{Activation, DeltaInput, NormWeights, Qkv, Rope, Rotation, Routes, Routing, Stack};

/// Tensors are `[rows, _]`, with a row for each of the batch's and perhaps more, whose results mean nothing.
#[derive(Clone)]
pub enum Op {
    /// Each row of `x` becomes its token's row of `table`, plus its position's row of `positions`. The table starts at
    /// the token `first`, and gives zeros for those that it lacks.
    Embed {
        x: Tensor,
        table: Tensor,
        first: usize,
        positions: Option<Tensor>,
    },
    /// The angles for the rows' positions.
    Rotation {
        rotation: Rotation,
        rope: Rope,
    },
    /// `x += residual`, then `out = norm(x)`.
    Norm {
        out: Tensor,
        x: Tensor,
        residual: Option<Tensor>,
        norm: NormWeights,
    },
    /// `c = a × b`
    Matmul {
        c: Tensor,
        a: Tensor,
        b: Tensor,
    },
    /// `c += scale × a × b`
    MatmulAdd {
        c: Tensor,
        scale: f32,
        a: Tensor,
        b: Tensor,
    },
    /// `x += bias`, which is one row or has the same shape.
    Add {
        x: Tensor,
        bias: Tensor,
    },
    CacheQkv(Box<CacheQkv>),
    /// Each row's query attends to its pages of one layer's cache.
    AttendPaged {
        out: Tensor,
        query: Tensor,
        layer: usize,
        sinks: Option<Tensor>,
    },
    /// Each with a row's state in one layer's cache, which it changes.
    Convolve {
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        layer: usize,
    },
    DeltaRule {
        out: Tensor,
        input: DeltaInput,
        layer: usize,
    },
    /// Along the last axis. The parts are views of rank 3, with any strides. They are cast to the type of `out`.
    Concatenate {
        out: Tensor,
        parts: Vec<Tensor>,
    },
    Route {
        routes: Routes,
        logits: Tensor,
        routing: Routing,
    },
    /// Sorts the pairs into `places` and `starts`, which are as in [`Groups`](crate::Groups) but in `U32`. Each pair's
    /// row of `out [pairs, _]` becomes its token's row of `x`. The groups are the experts from `first_expert` on, and
    /// any other expert's pairs have the place [`NOT_LOCAL`](crate::NOT_LOCAL).
    Dispatch {
        out: Tensor,
        places: Tensor,
        starts: Tensor,
        x: Tensor,
        experts: Tensor,
        first_expert: usize,
    },
    /// With no `starts`, the groups share the rows equally. Rows after the last group are left as they are.
    /// `bias` is `[groups × columns]`.
    MatmulGroups {
        c: Tensor,
        a: Tensor,
        b: Stack,
        bias: Option<Tensor>,
        starts: Option<Tensor>,
    },
    /// With no `places`, the pairs are not sorted. Those that are not local are left out. `out` may be in float32.
    Combine {
        out: Tensor,
        x: Tensor,
        places: Option<Tensor>,
        weights: Tensor,
    },
    /// `x` and `up` may be columns of one matrix.
    Activate {
        activation: Activation,
        out: Tensor,
        x: Tensor,
        up: Option<Tensor>,
    },
    /// Draws each row's next token, into the batch.
    Sample {
        logits: Tensor,
    },
    /// What several ranks do together. On a GPU it only launches, so that a graph can hold it.
    Collective(Arc<dyn Fn() -> anyhow::Result<()> + Send + Sync>),
}

/// Adds the biases, normalises the heads of queries and keys, and rotates them. The queries then go to `query`, and
/// the keys and values into one layer's cache. A latent cache takes only the keys.
#[derive(Clone)]
pub struct CacheQkv {
    pub query: Tensor,
    pub layer: usize,
    /// These may be columns of one matrix, and may be overwritten.
    pub projected: Qkv,
    pub biases: [Option<Tensor>; 3],
    pub head_norms: Option<[NormWeights; 2]>,
    pub rotation: Option<Rotation>,
}

impl Op {
    /// As the self-check names it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::Rotation { .. } => "rotation",
            Self::Norm { .. } => "norm",
            Self::Matmul { .. } => "matmul",
            Self::MatmulAdd { .. } => "matmul_add",
            Self::Add { .. } => "add",
            Self::CacheQkv(_) => "cache_qkv",
            Self::AttendPaged { .. } => "attend_paged",
            Self::Convolve { .. } => "convolve",
            Self::DeltaRule { .. } => "delta_rule",
            Self::Concatenate { .. } => "concatenate",
            Self::Route { .. } => "route",
            Self::Dispatch { .. } => "dispatch",
            Self::MatmulGroups { .. } => "matmul_groups",
            Self::Combine { .. } => "combine",
            Self::Activate { .. } => "activate",
            Self::Sample { .. } => "sample",
            Self::Collective(_) => "collective",
        }
    }

    /// Those of its product, if it is one.
    pub fn flops(&self) -> u64 {
        match self {
            Self::Matmul { c, a, .. } | Self::MatmulAdd { c, a, .. } | Self::MatmulGroups { c, a, .. } => {
                2 * (c.elem_count() * a.dims()[1]) as u64
            }
            _ => 0,
        }
    }
}

/// A new, contiguous tensor of views that are joined along their last axis.
pub fn concatenate(parts: &[Tensor]) -> Result<Tensor> {
    Tensor::cat(&parts.iter().map(Tensor::contiguous).collect::<Result<Vec<_>>>()?, D::Minus1)
}
