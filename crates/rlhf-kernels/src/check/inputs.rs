//! Generates the inputs of one round of a case. They are seeded by the round, and have irregular sizes.

use std::ops::Range;

use anyhow::Result;
use candle_core::{DType, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::{ModelShape, Sizes};
use crate::{Heads, Indices, Kernels, Qkv, Reference, Segment, Segments};

/// A larger tensor repeats this many random numbers. The count is prime, so no two rows are equal.
const MAX_RANDOM_VALUES: usize = 1_299_709;
/// The backward GEMMs use at most this much of a model's vocabulary, since all of it would take gigabytes.
const MAX_BACKWARD_VOCABULARY: usize = 1 << 15;

/// A soft cap that is low enough to bend the scores of the cases, which a real model's would barely change.
pub const SOFT_CAP: f32 = 1.5;

pub struct CheckInputs {
    pub rng: StdRng,
    pub round: usize,
    pub reference: Reference,
    /// The model whose sizes are used in place of small ones.
    pub model: Option<ModelShape>,
    /// The only heads to check, or `None` to check every head size.
    pub only_heads: Option<Heads>,
}

pub struct Logits {
    /// float32 `[rows, vocabulary]`
    pub logits: Tensor,
    pub targets: Indices,
    pub temperature: f32,
}

impl CheckInputs {
    pub fn new(kernels: &dyn Kernels, round: usize, sizes: Sizes) -> Self {
        Self {
            rng: StdRng::seed_from_u64(round as u64),
            round,
            reference: Reference::matching(kernels),
            model: if let Sizes::Model(model) = sizes { Some(model) } else { None },
            only_heads: if let Sizes::SmallLike(heads) = sizes { Some(heads) } else { None },
        }
    }

    /// Whether the round should cover the kernels for every head size.
    pub fn tries_all_heads(&self) -> bool {
        self.model.is_none() && self.only_heads.is_none()
    }

    /// Returns one bit of the round's number. Four rounds cover every combination of bits 0 and 1.
    pub fn round_bit(&self, which: usize) -> bool {
        self.round >> which & 1 == 1
    }

    pub fn size(&mut self, range: Range<usize>) -> usize {
        self.rng.random_range(range)
    }

    /// Returns a random width, which is odd in some rounds and a multiple of 8 in the others. The GPU loads those
    /// differently.
    pub fn width(&mut self, range: Range<usize>) -> usize {
        if self.round_bit(0) { self.size(range) | 1 } else { self.size(range).next_multiple_of(8) }
    }

    /// Returns one of the model's sizes, or a random [`width`](Self::width) if there is no model.
    pub fn model_size(&mut self, size: fn(ModelShape) -> usize, range: Range<usize>) -> usize {
        self.model.map_or_else(|| self.width(range), size)
    }

    pub fn hidden(&mut self, range: Range<usize>) -> usize {
        self.model_size(|model| model.hidden, range)
    }

    /// Returns float32 values that are uniform within ±`scale`.
    pub fn floats(&mut self, shape: &[usize], scale: f32) -> Result<Tensor> {
        let count: usize = shape.iter().product();
        let values = (0..count.min(MAX_RANDOM_VALUES)).map(|_| self.rng.random_range(-scale..scale));
        let values = Tensor::from_iter(values, &self.reference.device)?;
        let repeated = Tensor::cat(&vec![values; count.div_ceil(MAX_RANDOM_VALUES)], 0)?;
        Ok(if count > MAX_RANDOM_VALUES { repeated.narrow(0, 0, count)? } else { repeated }.reshape(shape)?)
    }

    pub fn activations(&mut self, shape: &[usize], scale: f32) -> Result<Tensor> {
        Ok(self.floats(shape, scale)?.to_dtype(self.reference.precision)?)
    }

    /// Returns a matrix in one of the dtypes that the kernels read weights in, depending on the round.
    pub fn weights(&mut self, shape: &[usize]) -> Result<Tensor> {
        let on_cpu = [DType::F32, DType::BF16, DType::F16][self.round % 3];
        let dtype = if self.reference.device.is_cpu() { on_cpu } else { self.result_type() };
        Ok(self.floats(shape, 1.0)?.to_dtype(dtype)?)
    }

    pub fn result_type(&self) -> DType {
        if self.round_bit(1) { DType::F32 } else { self.reference.precision }
    }

    pub fn rows(&mut self, count: usize, below: usize) -> Indices {
        (0..count).map(|_| self.size(0..below)).collect()
    }

    /// Returns the operands of GEMMs, with each operand both plain and transposed. Every fourth round has a dimension
    /// of 1.
    pub fn gemm_operands(&mut self) -> Result<Vec<[Tensor; 2]>> {
        if let Some(model) = self.model {
            return self.model_gemm_operands(model);
        }
        let mut sides = [self.size(1..150), self.width(1..900), self.width(1..300)];
        if self.round_bit(0) && self.round_bit(1) {
            sides[self.round / 4 % 3] = 1;
        }
        let [m, k, n] = sides;
        let lefts = [self.activations(&[m, k], 1.0)?, self.activations(&[k, m], 1.0)?.t()?];
        let rights = [self.weights(&[k, n])?, self.weights(&[n, k])?.t()?];
        Ok(lefts.iter().flat_map(|a| rights.iter().map(move |b| [a.clone(), b.clone()])).collect())
    }

    /// Returns the GEMMs of one of the model's linear layers, which depends on the round: the forward pass of a
    /// micro-batch and of a decode step, and the two GEMMs of the backward pass.
    fn model_gemm_operands(&mut self, model: ModelShape) -> Result<Vec<[Tensor; 2]>> {
        let ModelShape { hidden, intermediate, vocabulary, heads } = model;
        let qkv = heads.widths().iter().sum();
        let layers = [[hidden, qkv], [intermediate, hidden], [hidden, 2 * intermediate], [hidden, vocabulary]];
        let [inputs, outputs] = layers[self.round % 4];
        let tokens = self.size(150..300);
        let x = self.activations(&[tokens, inputs], 1.0)?;
        let weight = self.activations(&[outputs, inputs], 1.0)?;
        let d = self.activations(&[tokens, outputs.min(MAX_BACKWARD_VOCABULARY)], 1.0)?;
        Ok(vec![
            [x.clone(), weight.t()?],
            [x.narrow(0, 0, 8)?, weight.t()?],
            [d.clone(), weight.narrow(0, 0, d.dim(1)?)?],
            [d.t()?, x],
        ])
    }

    /// Returns attention heads. On a GPU they have only the sizes with dedicated kernels, and realistic GQA ratios. Two
    /// rounds in four have a sliding window, and three in eight have a soft cap.
    pub fn heads(&mut self) -> Heads {
        let (key, group, size) = match self.model {
            Some(model) => return model.heads,
            None if self.reference.device.is_cpu() => (self.size(1..3), self.size(1..11), 2 * self.size(1..36)),
            None => [(1, 7, 64), (2, 4, 128), (1, 2, 64), (1, 5, 128), (3, 1, 64), (2, 6, 128)][self.round % 6],
        };
        let size = self.only_heads.map_or(size, |only_heads| only_heads.size);
        let has_window = self.round_bit(1) && self.only_heads.is_none_or(|only_heads| only_heads.window.is_some());
        let window = has_window.then(|| self.size(if self.round_bit(2) { 1..9 } else { 30..130 }));
        let has_cap = self.only_heads.map_or(matches!(self.round % 8, 3 | 5 | 7), |heads| heads.soft_cap.is_some());
        let soft_cap = has_cap.then_some(SOFT_CAP);
        Heads { scale: 0.9 / (size as f32).sqrt(), window, soft_cap, ..Heads::new(key * group, key, size) }
    }

    /// Returns [`heads`](Self::heads), and in some rounds also large ones: on a GPU the largest that have dedicated
    /// kernels, and on the CPU Gemma 4's.
    pub fn all_heads(&mut self) -> Vec<Heads> {
        let heads = self.heads();
        let mut all = vec![heads];
        if self.tries_all_heads() && !self.reference.device.is_cpu() && self.round % 4 == 3 {
            all.push(Heads { window: heads.window, soft_cap: heads.soft_cap, ..Heads::new(2, 1, 256) });
        }
        if self.tries_all_heads() && self.reference.device.is_cpu() && self.round == 3 {
            all.push(Heads::new(2, 1, 512));
        }
        all
    }

    /// Returns a tree of shared prefixes, depth first: each sequence keeps a prefix of the one before it, and adds
    /// rows. One round in four shares nothing, and one has a prefix that more than 600 rows attend to.
    pub fn segments(&mut self) -> Segments {
        let shares = !self.round.is_multiple_of(4);
        let is_wide = self.round % 4 == 2;
        let mut path = Vec::<usize>::new();
        let mut end = 0;
        let count = if is_wide { 12 } else { self.size(3..7) };
        let stretch = if self.model.is_some() { 4 } else { 1 };
        let segment = |_| {
            let kept = if shares { self.size(0..path.len() + 1) } else { 0 };
            path.truncate(kept.max(if is_wide { 40 } else { 0 }));
            let context = path.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect();
            let lengths = if is_wide { 50..70 } else { [1..2, 1..20, 60..150][self.size(0..3)].clone() };
            let rows = end..end + self.size(lengths.start..stretch * lengths.end);
            path.extend(rows.clone());
            end = rows.end;
            Segment { rows, context }
        };
        (0..count).map(segment).collect()
    }

    /// Returns a prefix with so many short continuations that a GPU needs several launches to attend.
    pub fn continuations(&mut self) -> Segments {
        let prefix = self.size(40..50);
        let continuation =
            |index: usize| Segment { rows: prefix + 2 * index..prefix + 2 * index + 2, context: vec![0..prefix; 1] };
        [Segment { rows: 0..prefix, context: Vec::new() }].into_iter().chain((0..14).map(continuation)).collect()
    }

    pub fn qkv(&mut self, heads: Heads, queries: usize, keys: usize) -> Result<Qkv> {
        let query = self.activations(&[queries, heads.query_width()], 2.0)?;
        let key = self.activations(&[keys, heads.key_width()], 2.0)?;
        let value = self.activations(&[keys, heads.key_width()], 2.0)?;
        Ok(Qkv { query, key, value })
    }

    /// Returns logits, their target tokens and a temperature. One round in four has a vocabulary of realistic size.
    pub fn logits(&mut self) -> Result<Logits> {
        let rows = self.size(3..9);
        let vocabulary =
            self.model_size(|model| model.vocabulary, if self.round % 4 == 1 { 60_000..70_000 } else { 2..3000 });
        let logits = self.floats(&[rows, vocabulary], 12.0)?;
        let targets = self.rows(rows, vocabulary);
        Ok(Logits { logits, targets, temperature: self.rng.random_range(0.3..1.5) })
    }
}
