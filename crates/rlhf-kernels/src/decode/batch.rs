//! The sequences of one decoding step, and the tokens that it draws for them.

use std::time::Duration;

use candle_core::{DType, Result, Tensor};

use crate::{Heads, Kernels, SampledToken, Sampling, require};

/// Tokens in a page of the KV cache.
pub const PAGE: usize = 32;

/// Where the token at `position` of a sequence with these pages lies.
pub fn slot(pages: &[u32], position: usize) -> u32 {
    pages[position / PAGE] * PAGE as u32 + (position % PAGE) as u32
}

#[derive(Clone, Copy)]
pub enum Token {
    Known(u32),
    /// What the step before drew for this row, which the host need not have seen.
    Drawn(usize),
}

/// A sequence's last token, which is not yet in the cache.
#[derive(Clone)]
pub struct DecodeRow {
    pub token: Token,
    pub position: usize,
    /// As far as `position`.
    pub pages: Vec<u32>,
    /// Draws its next token.
    pub uniform: f64,
    pub sampling: Sampling,
}

pub struct DecodeBatch {
    pub(crate) heads: Heads,
    pub(crate) layers: usize,
    /// Of any step, and of any row.
    pub(crate) most_rows: usize,
    pub(crate) most_pages: usize,
    /// Each layer's keys and values, `[pages × PAGE, key heads × size]`.
    pub(crate) cache: Vec<[Tensor; 2]>,
    pub(crate) rows: Vec<DecodeRow>,
    /// float32 `[most rows, SampledToken::FIELDS]`
    pub(crate) sampled: Tensor,
    /// What a GPU keeps of it, in a type of its own.
    #[cfg(feature = "cuda")]
    pub(crate) uploaded: std::sync::OnceLock<Box<dyn std::any::Any + Send + Sync>>,
}

impl DecodeBatch {
    /// With no rows yet.
    pub fn new(
        kernels: &dyn Kernels,
        heads: Heads,
        layers: usize,
        [most_rows, most_pages]: [usize; 2],
    ) -> Result<Self> {
        let mut batch = Self {
            heads,
            layers,
            most_rows,
            most_pages,
            cache: Vec::new(),
            rows: Vec::new(),
            sampled: Tensor::zeros((most_rows, SampledToken::FIELDS), DType::F32, kernels.device())?,
            #[cfg(feature = "cuda")]
            uploaded: Default::default(),
        };
        batch.clear(kernels).map(|()| batch)
    }

    /// Whether it has room for so many rows, of so many pages each.
    pub fn holds(&self, [rows, pages]: [usize; 2]) -> bool {
        rows <= self.most_rows && pages <= self.most_pages
    }

    /// Sets what the next step works on. A GPU gets all of it in one upload, the cache's addresses too, so a recording
    /// outlasts a cache.
    pub fn fill(&mut self, kernels: &dyn Kernels, cache: &[[Tensor; 2]], rows: Vec<DecodeRow>) -> Result<()> {
        let pages = cache.first().map_or(Ok(0), |[keys, _]| keys.dim(0))? / PAGE;
        let is_table = |table: &Tensor| {
            table.dims() == [pages * PAGE, self.heads.key_width()] && table.dtype() == kernels.precision()
        };
        let is_within = |row: &DecodeRow| {
            (row.position / PAGE..self.most_pages).contains(&row.pages.len().wrapping_sub(1))
                && row.pages.iter().all(|&page| (page as usize) < pages)
                && !matches!(row.token, Token::Drawn(earlier) if earlier >= self.most_rows)
                && row.sampling.top_k != Some(0)
        };
        require!(cache.iter().flatten().all(is_table) && (cache.is_empty() || cache.len() == self.layers));
        require!(rows.len() <= self.most_rows && rows.iter().all(is_within));
        (self.cache, self.rows) = (cache.into(), rows);
        kernels.gpu().map_or(Ok(()), |gpu| gpu.upload_batch(self))
    }

    /// Lets go of the cache. With no rows, a step changes nothing but its own buffers.
    pub fn clear(&mut self, kernels: &dyn Kernels) -> Result<()> {
        self.fill(kernels, &[], Vec::new())
    }

    /// Starts to read back what the step has drawn. The next step may start before that is done.
    pub fn start_reading(&self, kernels: &dyn Kernels) -> Result<PendingTokens> {
        Ok(PendingTokens(match kernels.gpu() {
            Some(gpu) => gpu.download_batch(self)?,
            None => Box::new(self.sampled.narrow(0, 0, self.rows.len())?.flatten_all()?.to_vec1::<f32>()?),
        }))
    }
}

/// A step's tokens, on their way to the host.
pub struct PendingTokens(Box<dyn Download>);

impl PendingTokens {
    /// With the time that a GPU spent on the step.
    pub fn wait(self) -> Result<(Vec<SampledToken>, Duration)> {
        let (fields, time) = self.0.wait()?;
        Ok((fields.chunks(SampledToken::FIELDS).map(SampledToken::from_fields).collect(), time))
    }
}

pub trait Download {
    /// The values, and how long the GPU worked from the batch's upload until it sent them.
    fn wait(self: Box<Self>) -> Result<(Vec<f32>, Duration)>;
}

impl Download for Vec<f32> {
    fn wait(self: Box<Self>) -> Result<(Vec<f32>, Duration)> {
        Ok((*self, Duration::ZERO))
    }
}
