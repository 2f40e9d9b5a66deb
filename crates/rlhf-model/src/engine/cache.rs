//! The KV cache: fixed-size pages, so that sequences of any length come and go without moving anything.

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_kernels::PAGE;

use crate::model::Model;

pub struct KvCache {
    /// Each block's keys and values, `[pages × PAGE, key heads × size]`.
    pub layers: Vec<[Tensor; 2]>,
    pub pages: usize,
    free: Vec<u32>,
}

impl KvCache {
    pub fn new(model: &Model, pages: usize) -> Result<Self> {
        let shape = (pages * PAGE, model.config.heads.key_width());
        let zeros = || Tensor::zeros(shape, model.kernels().precision(), model.kernels().device());
        let layers = (0..model.config.layers).map(|_| Ok([zeros()?, zeros()?])).collect::<Result<_>>()?;
        Ok(Self { layers, pages, free: (0..pages as u32).rev().collect() })
    }

    pub fn free_pages(&self) -> usize {
        self.free.len()
    }

    pub fn allocate(&mut self, count: usize) -> Result<Vec<u32>> {
        let rest = self.free.len().checked_sub(count).context("the KV cache is full")?;
        Ok(self.free.drain(rest..).rev().collect())
    }

    pub fn release(&mut self, pages: &[u32]) {
        self.free.extend(pages.iter().rev());
    }
}
