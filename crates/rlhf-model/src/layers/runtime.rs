//! What a layer computes with.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_kernels::{Activation, Kernels, Stack};

use crate::params::{Id, Params};

#[derive(Clone, Copy)]
pub(crate) struct Runtime<'a> {
    pub params: &'a Params,
    pub kernels: &'a dyn Kernels,
    pub flops: &'a Flops,
}

impl Runtime<'_> {
    pub fn tensor(self, id: Id) -> Tensor {
        self.params.tensor(id)
    }

    pub fn matmul(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.matmul_in(a, b, self.kernels.precision())
    }

    pub fn matmul_in(self, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
        self.flops.add_linear(2 * (a.elem_count() * b.dim(1)?) as u64);
        Ok(self.kernels.matmul(a, b, dtype)?)
    }

    pub fn matmul_add(self, c: &Tensor, scale: f32, a: &Tensor, b: &Tensor) -> Result<()> {
        self.flops.add_linear(2 * (a.elem_count() * b.dim(1)?) as u64);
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

    /// Makes `x` the sum of the shares of the ranks that split each matrix.
    pub fn sum_shares(self, x: &Tensor) -> Result<()> {
        self.params.ranks.tensor.sum_in_place(x)
    }

    /// `x` itself if the factor is 1.
    pub fn scale(self, x: &Tensor, factor: f32) -> Result<Tensor> {
        Ok(if factor == 1.0 { x.clone() } else { self.kernels.activate(Activation::Linear(factor), x, None)? })
    }
}

/// Counts of floating-point operations.
#[derive(Default)]
pub struct Flops {
    linear: AtomicU64,
    useful: AtomicU64,
}

impl Flops {
    /// Those of the linear layers, so far.
    pub fn linear(&self) -> u64 {
        self.linear.load(Relaxed)
    }

    /// As MFU counts them: with attention, and without what is computed a second time to save memory.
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

    pub(crate) fn repeat<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = self.useful();
        let result = work();
        self.useful.store(before, Relaxed);
        result
    }
}
