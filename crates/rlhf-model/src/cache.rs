//! The KV cache: fixed-size pages, so that sequences of any length come and go without moving anything.

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_kernels::{Indices, Qkv};

use crate::Model;

/// Tokens in a page. flash-attn's paged kernel needs a multiple of 32.
pub const PAGE: usize = 32;

pub struct Cache<'a> {
    model: &'a Model,
    /// Each block's keys and values, `[pages × PAGE, key heads × size]`.
    layers: Vec<[Tensor; 2]>,
    free: Vec<u32>,
    /// Slots to copy from and to.
    copies: Vec<[u32; 2]>,
}

impl<'a> Cache<'a> {
    pub fn new(model: &'a Model, pages: usize) -> Result<Self> {
        let zeros = || {
            Tensor::zeros(
                (pages * PAGE, model.config.heads.key_width()),
                model.kernels.precision(),
                model.kernels.device(),
            )
        };
        let layers = (0..model.config.layers).map(|_| Ok([zeros()?, zeros()?])).collect::<Result<_>>()?;
        Ok(Self { model, layers, free: (0..pages as u32).rev().collect(), copies: Vec::new() })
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
    pub fn write(&self, layer: usize, slots: &Indices, key: &Tensor, value: &Tensor) -> Result<()> {
        let [keys, values] = &self.layers[layer];
        self.model.kernels.scatter(keys, slots, key)?;
        Ok(self.model.kernels.scatter(values, slots, value)?)
    }

    /// Has the first `tokens` of one page copied to another by [`finish_copies`](Self::finish_copies).
    pub fn copy(&mut self, from: u32, to: u32, tokens: usize) {
        self.copies.extend((0..tokens).map(|token| [from, to].map(|page| slot(&[page], token))));
    }

    /// All at once, in every block.
    pub fn finish_copies(&mut self) -> Result<()> {
        let (copies, kernels) = (std::mem::take(&mut self.copies), &self.model.kernels);
        let [from, to]: [Indices; 2] = [0, 1].map(|side| copies.iter().map(|copy| copy[side]).collect());
        for table in self.layers.iter().flatten().filter(|_| !copies.is_empty()) {
            kernels.scatter(table, &to, &kernels.gather(table, &from)?)?;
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
