//! A decoding step as data: a list of operations on tensors that stay in place, and a [`DecodeBatch`] with all that
//! changes from one token to the next. So a step allocates nothing, and a GPU can replay it as a graph.

mod batch;
pub(crate) mod composed;
mod recording;

use candle_core::Tensor;

pub use batch::{DecodeBatch, DecodeRow, Download, PAGE, PendingTokens, Token, slot};
pub use recording::{Graph, Recording};

use crate::{Activation, NormWeights, Qkv, Rope, Rotation};

/// Tensors are `[rows, _]`, with a row for each of the batch's and perhaps more, whose results mean nothing.
#[derive(Clone)]
pub enum Op {
    /// Each row of `x` becomes its token's row of `table`, plus its position's row of `positions`.
    Embed {
        x: Tensor,
        table: Tensor,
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
    /// `x += bias`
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
}

/// Adds the biases, normalises the heads of queries and keys, and rotates them. The queries then go to `query`, and
/// the keys and values into one layer's cache.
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
            Self::Activate { .. } => "activate",
            Self::Sample { .. } => "sample",
        }
    }

    /// Those of its product for each row, if it is one.
    pub fn flops_per_row(&self) -> u64 {
        match self {
            Self::Matmul { b, .. } | Self::MatmulAdd { b, .. } => 2 * b.elem_count() as u64,
            _ => 0,
        }
    }
}
