//! How the tokens of a packed batch are arranged for a block, and the context of its backward pass.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_kernels::{Indices, Rotation, Scan};

use crate::layers::runtime::Runtime;
use crate::layers::ulysses::UlyssesAttention;
use crate::params::Gradients;

#[derive(Clone, Copy)]
pub(crate) struct TokenLayout<'a> {
    pub ulysses: &'a UlyssesAttention,
    /// Each of the model's RoPEs, at the tokens' positions.
    pub rotations: &'a [Rotation],
    /// The order of the tokens for recurrent layers, if the model has any.
    pub scan: Option<&'a Scan>,
    pub outputs: &'a ResponseRows,
    /// In the last block, the rows that predict a response token. The other rows are needed there only as context.
    pub output_rows: Option<&'a Indices>,
}

/// The response tokens of a packed batch that this rank computes, in order.
#[derive(Default)]
pub(crate) struct ResponseRows {
    /// The sequence of each token.
    pub sequences: Vec<u32>,
    /// The row that predicts each token.
    pub rows: Vec<u32>,
}

/// What every layer's backward pass needs.
#[derive(Clone, Copy)]
pub(crate) struct BackwardContext<'a> {
    pub rt: Runtime<'a>,
    pub grads: &'a Gradients,
    pub layout: TokenLayout<'a>,
    pub shared: &'a SharedGradients,
}

/// The gradients of activations that a block reads from outside the residual stream.
#[derive(Default)]
pub(crate) struct SharedGradients {
    /// The gradients of shared keys and values, by the index of their cache.
    pub keys_and_values: RefCell<HashMap<usize, [Tensor; 2]>>,
    /// The gradient of each block's per-layer embedding, from the last block to the first.
    pub per_layer: RefCell<Vec<Tensor>>,
}

impl<'a> TokenLayout<'a> {
    pub fn scan(self) -> Result<&'a Scan> {
        self.scan.context("a recurrent layer has no order for its tokens")
    }

    /// Selects the output rows of `x [tokens, _]`.
    pub fn select_output_rows(self, rt: Runtime, x: &Tensor) -> Result<Tensor> {
        match self.output_rows {
            Some(rows) if x.dtype() == rt.kernels.precision() => Ok(rt.kernels.gather(x, rows)?),
            // `Kernels::gather` would round float32 to the compute precision.
            Some(rows) => Ok(x.index_select(rows.tensor(x.device())?, 0)?),
            None => Ok(x.clone()),
        }
    }

    /// Expands `d [output rows, _]` to `[tokens, _]`, with zeros in the other rows.
    pub fn select_backward(self, rt: Runtime, d: Tensor, tokens: usize) -> Result<Tensor> {
        let Some(rows) = self.output_rows else { return Ok(d) };
        let expanded = Tensor::zeros((tokens, d.dim(1)?), d.dtype(), d.device())?;
        rt.kernels.scatter_add(&expanded, rows, &d)?;
        Ok(expanded)
    }
}
