//! The parameters and kernels that a layer computes with, and the count of its FLOPs.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_kernels::{Activation, Kernels, Stack, Weight};

use crate::params::{ParamId, ParamStore};

#[derive(Clone, Copy)]
pub(crate) struct Runtime<'a> {
    pub params: &'a ParamStore,
    pub kernels: &'a dyn Kernels,
    pub flops: &'a Flops,
}

impl Runtime<'_> {
    pub fn tensor(self, id: ParamId) -> Tensor {
        self.params.tensor(id)
    }

    /// Returns a matrix parameter as the operand of a GEMM. Unlike [`tensor`](Self::tensor), it may be quantized.
    pub fn weight(self, id: ParamId) -> Weight {
        self.params.weight(id)
    }

    /// This and the other GEMM methods call the kernels and count the FLOPs.
    pub fn matmul(self, a: &Tensor, b: &Weight) -> Result<Tensor> {
        self.matmul_in(a, b, self.kernels.precision())
    }

    pub fn matmul_in(self, a: &Tensor, b: &Weight, dtype: DType) -> Result<Tensor> {
        self.flops.add_linear(2 * (a.elem_count() * b.columns()?) as u64);
        Ok(self.kernels.matmul(a, b, dtype)?)
    }

    pub fn matmul_add(self, c: &Tensor, scale: f32, a: &Tensor, b: &Weight) -> Result<()> {
        self.flops.add_linear(2 * (a.elem_count() * b.columns()?) as u64);
        Ok(self.kernels.matmul_add(c, scale, a, b)?)
    }

    pub fn matmul_groups(self, c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Result<Tensor> {
        self.flops.add_linear(2 * (a.elem_count() * b.dims()[1]) as u64);
        Ok(self.kernels.matmul_groups(c, a, b, starts)?)
    }

    pub fn matmul_groups_backward(self, d_b: &Stack, a: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()> {
        self.flops.add_linear(2 * (a.elem_count() * d.dim(1)?) as u64);
        Ok(self.kernels.matmul_groups_backward(d_b, a, d, starts)?)
    }

    /// All-reduces `x` in place over the tensor-parallel group.
    pub fn all_reduce(self, x: &Tensor) -> Result<()> {
        self.params.ranks.tensor.all_reduce_in_place(x)
    }

    pub fn copy(self, x: &Tensor) -> Result<Tensor> {
        Ok(self.kernels.convert(x, x.dtype())?)
    }

    /// Returns the sum of the streams of `x [rows, streams × width]`, with float32 `weights [rows, streams]`.
    pub fn sum_streams(self, x: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let streams = weights.elem_count();
        Ok(self.kernels.combine(&x.reshape((streams, ()))?, &(0..streams).collect(), weights)?)
    }

    /// Returns `factor × x`, which is `x` itself, and no copy, if the factor is 1.
    pub fn scale(self, x: &Tensor, factor: f32) -> Result<Tensor> {
        Ok(if factor == 1.0 { x.clone() } else { self.kernels.activate(Activation::Linear(factor), x, None)? })
    }
}

/// Running counts of a model's floating-point operations.
#[derive(Default)]
pub struct Flops {
    linear: AtomicU64,
    useful: AtomicU64,
}

impl Flops {
    /// Returns the FLOPs of the linear layers, including any recomputation.
    pub fn linear(&self) -> u64 {
        self.linear.load(Relaxed)
    }

    /// Returns the FLOPs that MFU counts: linear layers and attention, without recomputation.
    pub fn useful(&self) -> u64 {
        self.useful.load(Relaxed)
    }

    pub(crate) fn add_linear(&self, count: u64) {
        self.linear.fetch_add(count, Relaxed);
        self.useful.fetch_add(count, Relaxed);
    }

    pub(crate) fn add_attention(&self, count: u64) {
        self.useful.fetch_add(count, Relaxed);
    }

    /// Runs `work`, which recomputes activations, without counting its FLOPs as useful.
    pub(crate) fn recomputing<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = self.useful();
        let result = work();
        self.useful.store(before, Relaxed);
        result
    }
}
