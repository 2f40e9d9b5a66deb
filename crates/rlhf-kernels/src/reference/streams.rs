//! The reference for the kernels of hyper-connections.

use candle_core::{Result, Tensor};

use super::{sigmoid, to_f32};
use crate::streams::{broadcast_sizes, dot_sizes, gated_mean_shape};

pub fn gated_mean(gate: &Tensor, x: &Tensor, streams: usize) -> Result<Tensor> {
    let (rows, width) = gated_mean_shape(gate, x, streams)?;
    let gated = (sigmoid(&to_f32(gate)?)? * to_f32(x)?)?;
    gated.reshape((rows, streams, width))?.mean(1)?.to_dtype(x.dtype())
}

pub fn broadcast(x: &Tensor, weights: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
    broadcast_sizes(x, weights, residual)?;
    let mut output = to_f32(x)?.unsqueeze(1)?.broadcast_mul(&weights.unsqueeze(2)?)?.flatten_from(1)?;
    if let Some(residual) = residual {
        output = (output + to_f32(residual)?)?;
    }
    output.to_dtype(x.dtype())
}

pub fn dot(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    to_f32(x)?.reshape(&dot_sizes(x, y)?)?.broadcast_mul(&to_f32(y)?.unsqueeze(1)?)?.sum(2)
}
