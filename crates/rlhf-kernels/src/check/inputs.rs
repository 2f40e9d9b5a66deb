//! Makes the inputs of one round of a case: seeded, and of ragged sizes.

use std::ops::Range;

use anyhow::Result;
use candle_core::{DType, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::{ModelShape, Sizes};
use crate::{Heads, Indices, Kernels, Qkv, Reference, Segment, Segments};

/// A larger tensor repeats this many random numbers. It is prime, so no two rows are alike.
const MOST_RANDOM: usize = 1_299_709;
/// Of a model's vocabulary, in the backward products, whose operands and results would take gigabytes.
const MOST_WORDS: usize = 1 << 15;

pub struct Inputs {
    pub rng: StdRng,
    pub round: usize,
    pub reference: Reference,
    /// Whose sizes to take, in place of small ones.
    pub model: Option<ModelShape>,
    /// The only heads whose kernels are wanted, if not all are.
    pub like: Option<Heads>,
}

impl Inputs {
    pub fn new(kernels: &dyn Kernels, round: usize, sizes: Sizes) -> Self {
        Self {
            rng: StdRng::seed_from_u64(round as u64),
            round,
            reference: Reference::beside(kernels),
            model: if let Sizes::Model(model) = sizes { Some(model) } else { None },
            like: if let Sizes::SmallLike(heads) = sizes { Some(heads) } else { None },
        }
    }

    /// Whether it is to reach the kernels for every size of head.
    pub fn tries_all_heads(&self) -> bool {
        self.model.is_none() && self.like.is_none()
    }

    /// One of two options, of which four rounds take every combination.
    pub fn option(&self, which: usize) -> bool {
        self.round >> which & 1 == 1
    }

    pub fn size(&mut self, range: Range<usize>) -> usize {
        self.rng.random_range(range)
    }

    /// Odd, or a multiple of 8, which the GPU loads in another way.
    pub fn width(&mut self, range: Range<usize>) -> usize {
        if self.option(0) { self.size(range) | 1 } else { self.size(range).next_multiple_of(8) }
    }

    /// That size of the model, or else a [`width`](Self::width).
    pub fn real(&mut self, size: fn(ModelShape) -> usize, range: Range<usize>) -> usize {
        self.model.map_or_else(|| self.width(range), size)
    }

    pub fn hidden(&mut self, range: Range<usize>) -> usize {
        self.real(|model| model.hidden, range)
    }

    pub fn floats(&mut self, shape: &[usize], scale: f32) -> Result<Tensor> {
        let count: usize = shape.iter().product();
        let values = (0..count.min(MOST_RANDOM)).map(|_| self.rng.random_range(-scale..scale));
        let values = Tensor::from_iter(values, &self.reference.device)?;
        let repeated = Tensor::cat(&vec![values; count.div_ceil(MOST_RANDOM)], 0)?;
        Ok(if count > MOST_RANDOM { repeated.narrow(0, 0, count)? } else { repeated }.reshape(shape)?)
    }

    pub fn activations(&mut self, shape: &[usize], scale: f32) -> Result<Tensor> {
        Ok(self.floats(shape, scale)?.to_dtype(self.reference.precision)?)
    }

    /// In any type that the kernels read weights in.
    pub fn weights(&mut self, shape: &[usize]) -> Result<Tensor> {
        let on_cpu = [DType::F32, DType::BF16, DType::F16][self.round % 3];
        let dtype = if self.reference.device.is_cpu() { on_cpu } else { self.result_type() };
        Ok(self.floats(shape, 1.0)?.to_dtype(dtype)?)
    }

    pub fn result_type(&self) -> DType {
        if self.option(1) { DType::F32 } else { self.reference.precision }
    }

    pub fn rows(&mut self, count: usize, below: usize) -> Indices {
        (0..count).map(|_| self.size(0..below)).collect()
    }

    /// Each operand plain and transposed. The last round of four has a side of 1.
    pub fn products(&mut self) -> Result<Vec<[Tensor; 2]>> {
        if let Some(model) = self.model {
            return self.products_of(model);
        }
        let mut sides = [self.size(1..150), self.width(1..900), self.width(1..300)];
        if self.option(0) && self.option(1) {
            sides[self.round / 4 % 3] = 1;
        }
        let [m, k, n] = sides;
        let lefts = [self.activations(&[m, k], 1.0)?, self.activations(&[k, m], 1.0)?.t()?];
        let rights = [self.weights(&[k, n])?, self.weights(&[n, k])?.t()?];
        Ok(lefts.iter().flat_map(|a| rights.iter().map(move |b| [a.clone(), b.clone()])).collect())
    }

    /// One of its linear layers in each round: forward, also as in decoding, and the two products of the backward pass.
    fn products_of(
        &mut self,
        ModelShape { hidden, intermediate, vocabulary, heads }: ModelShape,
    ) -> Result<Vec<[Tensor; 2]>> {
        let qkv = heads.widths().iter().sum();
        let layers = [[hidden, qkv], [intermediate, hidden], [hidden, 2 * intermediate], [hidden, vocabulary]];
        let [inputs, outputs] = layers[self.round % 4];
        let tokens = self.size(150..300);
        let x = self.activations(&[tokens, inputs], 1.0)?;
        let weight = self.activations(&[outputs, inputs], 1.0)?;
        let d = self.activations(&[tokens, outputs.min(MOST_WORDS)], 1.0)?;
        Ok(vec![
            [x.clone(), weight.t()?],
            [x.narrow(0, 0, 8)?, weight.t()?],
            [d.clone(), weight.narrow(0, 0, d.dim(1)?)?],
            [d.t()?, x],
        ])
    }

    /// On a GPU, only the sizes that have kernels of their own, in groups as models have them. Of four rounds, two have
    /// a window.
    pub fn heads(&mut self) -> Heads {
        let (key, group, size) = match self.model {
            Some(model) => return model.heads,
            None if self.reference.device.is_cpu() => (self.size(1..3), self.size(1..11), 2 * self.size(1..36)),
            None => [(1, 7, 64), (2, 4, 128), (1, 2, 64), (1, 5, 128), (3, 1, 64), (2, 6, 128)][self.round % 6],
        };
        let size = self.like.map_or(size, |like| like.size);
        let has_window = self.option(1) && self.like.is_none_or(|like| like.window.is_some());
        let window = has_window.then(|| self.size(if self.option(2) { 1..9 } else { 30..130 }));
        Heads { scale: 0.9 / (size as f32).sqrt(), window, ..Heads::new(key * group, key, size) }
    }

    /// Those, and in some rounds on a GPU the largest that it has kernels for.
    pub fn all_heads(&mut self) -> Vec<Heads> {
        let heads = self.heads();
        let adds = self.tries_all_heads() && !self.reference.device.is_cpu() && self.round % 4 == 3;
        [heads].into_iter().chain(adds.then_some(Heads { window: heads.window, ..Heads::new(2, 1, 256) })).collect()
    }

    /// A tree of prefixes, depth first: each sequence keeps some of the one before it, and adds rows. Of four rounds,
    /// one shares nothing, and one has a prefix that over 600 rows see.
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

    /// A prefix with so many short continuations that a GPU attends for them in several launches.
    pub fn continuations(&mut self) -> Segments {
        let prefix = self.size(40..50);
        let continuation =
            |at: usize| Segment { rows: prefix + 2 * at..prefix + 2 * at + 2, context: vec![0..prefix; 1] };
        [Segment { rows: 0..prefix, context: Vec::new() }].into_iter().chain((0..14).map(continuation)).collect()
    }

    pub fn qkv(&mut self, heads: Heads, queries: usize, keys: usize) -> Result<Qkv> {
        let query = self.activations(&[queries, heads.query_width()], 2.0)?;
        let [key, value] = [(); 2].map(|()| self.activations(&[keys, heads.key_width()], 2.0));
        Ok(Qkv { query, key: key?, value: value? })
    }

    /// With their targets and a temperature. One round of four has a vocabulary of real size.
    pub fn logits(&mut self) -> Result<(Tensor, Indices, f32)> {
        let rows = self.size(3..9);
        let vocabulary =
            self.real(|model| model.vocabulary, if self.round % 4 == 1 { 60_000..70_000 } else { 2..3000 });
        Ok((self.floats(&[rows, vocabulary], 12.0)?, self.rows(rows, vocabulary), self.rng.random_range(0.3..1.5)))
    }
}
