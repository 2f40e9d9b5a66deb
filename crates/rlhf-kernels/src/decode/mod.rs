//! A decode step as data: a list of operations on tensors whose addresses do not change, and a [`DecodeBatch`] with
//! everything that changes from one token to the next. So a step allocates nothing, and a GPU can replay it as a CUDA
//! graph.

mod batch;
mod capture;
pub(crate) mod composed;

use std::sync::Arc;

use candle_core::{D, Result, Tensor};

pub use batch::{
    CacheKind, DecodeBatch, DecodeOutput, DecodeRow, Download, InputToken, PAGE_SIZE, PendingTokens, slot,
};
pub use capture::{CapturedStep, Graph};

use crate::{
    Activation, BlockSelection, DeltaInput, Filter, IndexerInput, MambaInput, NgramHash, NormWeights, Qkv, Rope,
    Rotation, Routes, Routing, Stack, Weight,
};

/// One operation of a decode step.
///
/// Activations are `[rows, _]`. They have a row for each sequence of the batch, and may have rows of padding, whose
/// results are meaningless.
#[derive(Clone)]
pub enum Op {
    /// Sets each row of `x` to its token's row of `table`, plus its position's row of `positions`. With a
    /// tensor-parallel vocabulary, `table` starts at token `first`, and tokens outside it give zeros.
    Embed {
        x: Tensor,
        table: Tensor,
        first: usize,
        positions: Option<Tensor>,
    },
    /// Sets each row of `out [rows, heads × width]` to the rows of `table` that its n-grams hash to. `first` is as in
    /// [`Op::Embed`].
    EmbedNgrams {
        out: Tensor,
        table: Tensor,
        first: usize,
        hash: Arc<NgramHash>,
    },
    /// Computes RoPE's cosines and sines at the rows' positions.
    Rotation {
        rotation: Rotation,
        rope: Rope,
    },
    /// Applies RoPE to `x` in place.
    Rotate {
        x: Tensor,
        rotation: Rotation,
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
        b: Weight,
    },
    /// `c += scale × a × b`
    MatmulAdd {
        c: Tensor,
        scale: f32,
        a: Tensor,
        b: Weight,
    },
    /// `x += bias`, where `bias` is one row or has the shape of `x`.
    Add {
        x: Tensor,
        bias: Tensor,
    },
    CacheQkv(Box<CacheQkv>),
    /// Computes each row's attention over its pages of one layer's KV cache.
    AttendPaged {
        out: Tensor,
        query: Tensor,
        cache: usize,
        sinks: Option<Tensor>,
    },
    /// Stores each row's indexer key in `cache`, which is [`CacheKind::Keys`], and selects the row's blocks.
    SelectBlocks {
        selection: BlockSelection,
        input: IndexerInput,
        cache: usize,
    },
    /// Computes each row's attention over its selected blocks of one layer's KV cache.
    AttendSparse {
        out: Tensor,
        query: Tensor,
        selection: BlockSelection,
        cache: usize,
    },
    /// Takes one step of the causal convolution, and updates each row's state in the layer's cache.
    Convolve {
        out: Tensor,
        x: Tensor,
        filter: Filter,
        cache: usize,
    },
    /// Takes one step of the delta rule, and updates each row's state in the layer's cache.
    DeltaRule {
        out: Tensor,
        input: DeltaInput,
        cache: usize,
    },
    /// Takes one step of the selective scan, and updates each row's state in the layer's cache.
    SelectiveScan {
        out: Tensor,
        input: MambaInput,
        cache: usize,
    },
    /// See [`Kernels::gated_mean`](crate::Kernels::gated_mean).
    GatedMean {
        out: Tensor,
        gate: Tensor,
        x: Tensor,
        streams: usize,
    },
    /// See [`Kernels::broadcast_streams`](crate::Kernels::broadcast_streams).
    BroadcastStreams {
        out: Tensor,
        x: Tensor,
        weights: Tensor,
        residual: Option<Tensor>,
    },
    /// See [`Kernels::dot_streams`](crate::Kernels::dot_streams).
    DotStreams {
        out: Tensor,
        x: Tensor,
        y: Tensor,
    },
    /// Concatenates views of rank 3, with any strides, along the last axis, and casts them to the dtype of `out`.
    Concatenate {
        out: Tensor,
        parts: Vec<Tensor>,
    },
    /// Selects each row's experts from the router's logits.
    Route {
        routes: Routes,
        logits: Tensor,
        routing: Routing,
    },
    /// Sorts the pairs by expert, and copies each pair's row of `x` to its sorted row of `out [pairs, _]`. It writes
    /// `places` and `starts` as in [`ExpertGroups`](crate::ExpertGroups), but in `U32`.
    ///
    /// The groups are this rank's experts, which start at `first_expert`. The pairs of any other expert get the place
    /// [`NOT_LOCAL`](crate::NOT_LOCAL).
    Dispatch {
        out: Tensor,
        places: Tensor,
        starts: Tensor,
        x: Tensor,
        experts: Tensor,
        first_expert: usize,
    },
    /// Computes a grouped GEMM, and adds `bias [groups × columns]`. Without `starts`, the groups are of equal size.
    /// Rows after the last group are left unchanged.
    MatmulGroups {
        c: Tensor,
        a: Tensor,
        b: Stack,
        bias: Option<Tensor>,
        starts: Option<Tensor>,
    },
    /// Computes each token's weighted sum of its experts' outputs, skipping those on other ranks. Without `places`, the
    /// pairs are in token order. `out` may be float32.
    Combine {
        out: Tensor,
        x: Tensor,
        places: Option<Tensor>,
        weights: Tensor,
    },
    /// `out = activation(x) × up`. `x` and `up` may be column ranges of one matrix.
    Activate {
        activation: Activation,
        out: Tensor,
        x: Tensor,
        up: Option<Tensor>,
    },
    /// Samples each row's next token, and stores it in the batch.
    Sample {
        logits: Tensor,
    },
    /// Runs a collective among ranks. On a GPU it must only launch work, so that a CUDA graph can capture it.
    Collective(Arc<dyn Fn() -> anyhow::Result<()> + Send + Sync>),
}

/// The fused operation between the QKV projection and attention. It adds the biases, normalises each query and key
/// head, and applies RoPE. It then writes the queries to `query`, and the keys and values to one layer's KV cache. An
/// MLA cache takes only the keys.
#[derive(Clone)]
pub struct CacheQkv {
    pub query: Tensor,
    pub cache: usize,
    /// The projection's results, which may be column ranges of one matrix, and may be overwritten.
    pub projected: Qkv,
    /// The biases of the queries, the keys and the values.
    pub biases: [Option<Tensor>; 3],
    /// The norms of the queries and of the keys.
    pub head_norms: Option<[NormWeights; 2]>,
    pub rotation: Option<Rotation>,
}

impl Op {
    /// Returns the operation's name in the [self-check](crate::check::operations).
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::EmbedNgrams { .. } => "embed_ngrams",
            Self::Rotation { .. } => "rotation",
            Self::Rotate { .. } => "rotate",
            Self::Norm { .. } => "norm",
            Self::Matmul { b, .. } => b.operation_name("matmul"),
            Self::MatmulAdd { .. } => "matmul_add",
            Self::Add { .. } => "add",
            Self::CacheQkv(_) => "cache_qkv",
            Self::AttendPaged { .. } => "attend_paged",
            Self::SelectBlocks { .. } => "select_blocks",
            Self::AttendSparse { .. } => "attend_sparse",
            Self::Convolve { .. } => "convolve",
            Self::DeltaRule { .. } => "delta_rule",
            Self::SelectiveScan { .. } => "selective_scan",
            Self::GatedMean { .. } => "gated_mean",
            Self::BroadcastStreams { .. } => "broadcast_streams",
            Self::DotStreams { .. } => "dot_streams",
            Self::Concatenate { .. } => "concatenate",
            Self::Route { .. } => "route",
            Self::Dispatch { .. } => "dispatch",
            Self::MatmulGroups { b, .. } => b.matrix.operation_name("matmul_groups"),
            Self::Combine { .. } => "combine",
            Self::Activate { .. } => "activate",
            Self::Sample { .. } => "sample",
            Self::Collective(_) => "collective",
        }
    }

    /// Returns the floating-point operations of a GEMM, and 0 for any other operation.
    pub fn flops(&self) -> u64 {
        match self {
            Self::Matmul { c, a, .. } | Self::MatmulAdd { c, a, .. } | Self::MatmulGroups { c, a, .. } => {
                2 * (c.elem_count() * a.dims()[1]) as u64
            }
            _ => 0,
        }
    }
}

/// Concatenates views along their last axis, into a contiguous tensor.
pub fn concatenate(parts: &[Tensor]) -> Result<Tensor> {
    Tensor::cat(&parts.iter().map(Tensor::contiguous).collect::<Result<Vec<_>>>()?, D::Minus1)
}
