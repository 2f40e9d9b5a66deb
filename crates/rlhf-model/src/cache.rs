//! The KV cache: fixed-size pages, so that sequences of any length come and go without moving anything.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use rlhf_kernels::Qkv;

use crate::Model;

/// Tokens in a page. flash-attn's paged kernel needs a multiple of 32.
pub const PAGE: usize = 32;

pub struct Cache<'a> {
    model: &'a Model,
    /// Each block's keys and values, `[pages × PAGE, key heads × size]`.
    layers: Vec<[Tensor; 2]>,
    free: Vec<u32>,
}

impl<'a> Cache<'a> {
    pub fn new(model: &'a Model, pages: usize) -> Result<Self> {
        let zeros =
            || Tensor::zeros((pages * PAGE, model.config.heads.key_width()), DType::F32, model.kernels.device());
        let layers = (0..model.config.layers).map(|_| Ok([zeros()?, zeros()?])).collect::<Result<_>>()?;
        Ok(Self { model, layers, free: (0..pages as u32).rev().collect() })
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

    /// Stores row `i` of `key` and `value` in `slots[i]`.
    pub fn write(&self, layer: usize, slots: &[u32], key: &Tensor, value: &Tensor) -> Result<()> {
        let [keys, values] = &self.layers[layer];
        self.model.kernels.scatter(keys, slots, key)?;
        Ok(self.model.kernels.scatter(values, slots, value)?)
    }

    /// Copies the first `tokens` of one page to another, in every block.
    pub fn copy(&self, from: u32, to: u32, tokens: usize) -> Result<()> {
        let [from, to] = [from, to].map(|page| (0..tokens).map(|token| slot(&[page], token)).collect::<Vec<_>>());
        for table in self.layers.iter().flatten() {
            self.model.kernels.scatter(table, &to, &self.model.kernels.gather(table, &from)?)?;
        }
        Ok(())
    }

    /// `query`, with a block's whole cache as the keys and values.
    pub fn with_query(&self, layer: usize, query: Tensor) -> Qkv {
        let [key, value] = self.layers[layer].clone();
        Qkv { query, key, value }
    }
}

/// Where the token at `position` of a sequence with these pages lies.
pub fn slot(pages: &[u32], position: usize) -> u32 {
    pages[position / PAGE] * PAGE as u32 + (position % PAGE) as u32
}
