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

/// What a layer keeps of a sequence, in its two tables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cache {
    /// Keys and values, each `[pages × PAGE, key heads × size]`.
    Pages,
    /// The same within a sliding window, in pages of their own.
    Window(usize),
    /// Keys that are also the values, so the two tables are one.
    Latent,
    /// A convolution's state and the delta rule's, each float32 `[sequences, width]`. If the second is 0 wide, the two
    /// tables are one.
    State([usize; 2]),
}

/// A sequence's last token, which is not yet in the cache.
#[derive(Clone)]
pub struct DecodeRow {
    pub token: Token,
    pub position: usize,
    /// As far as `position`.
    pub pages: Vec<u32>,
    /// The same for layers with a window, if there are any. Those that it has left behind may be any page.
    pub window_pages: Vec<u32>,
    /// Its row of each table of states, which is no other sequence's.
    pub state: u32,
    /// Draws its next token.
    pub uniform: f64,
    pub sampling: Sampling,
}

impl DecodeRow {
    pub(crate) fn pages_in(&self, cache: Cache) -> &[u32] {
        if let Cache::Window(_) = cache { &self.window_pages } else { &self.pages }
    }
}

pub struct DecodeBatch {
    pub(crate) heads: Heads,
    pub(crate) layers: Vec<Cache>,
    /// Of any step, and of any row.
    pub(crate) most_rows: usize,
    pub(crate) most_pages: usize,
    /// Each layer's tables.
    pub(crate) cache: Vec<[Tensor; 2]>,
    pub(crate) rows: Vec<DecodeRow>,
    /// float32 `[most rows, SampledToken::FIELDS]`
    pub(crate) sampled: Tensor,
    /// In `U32`: what else a step leaves for the host, which is read with its tokens.
    pub(crate) notes: Option<Tensor>,
    /// What a GPU keeps of it, in a type of its own.
    #[cfg(feature = "cuda")]
    pub(crate) uploaded: std::sync::OnceLock<Box<dyn std::any::Any + Send + Sync>>,
}

impl DecodeBatch {
    /// With no rows yet.
    pub fn new(
        kernels: &dyn Kernels,
        heads: Heads,
        layers: &[Cache],
        [most_rows, most_pages]: [usize; 2],
        notes: Option<Tensor>,
    ) -> Result<Self> {
        let mut batch = Self {
            heads,
            layers: layers.into(),
            most_rows,
            most_pages,
            cache: Vec::new(),
            rows: Vec::new(),
            sampled: Tensor::zeros((most_rows, SampledToken::FIELDS), DType::F32, kernels.device())?,
            notes,
            #[cfg(feature = "cuda")]
            uploaded: Default::default(),
        };
        batch.clear(kernels).map(|()| batch)
    }

    pub(crate) fn heads_of(&self, layer: usize) -> Heads {
        Heads { window: if let Cache::Window(window) = self.layers[layer] { Some(window) } else { None }, ..self.heads }
    }

    /// Whether it has room for so many rows, of so many pages each.
    pub fn holds(&self, [rows, pages]: [usize; 2]) -> bool {
        rows <= self.most_rows && pages <= self.most_pages
    }

    /// Sets what the next step works on. A GPU gets all of it in one upload, the cache's addresses too, so a recording
    /// outlasts a cache.
    pub fn fill(&mut self, kernels: &dyn Kernels, cache: &[[Tensor; 2]], rows: Vec<DecodeRow>) -> Result<()> {
        require!(rows.len() <= self.most_rows && (cache.len() == self.layers.len() || rows.is_empty()));
        let is_within = |row: &DecodeRow| {
            row.pages.len().max(row.window_pages.len()) <= self.most_pages
                && !matches!(row.token, Token::Drawn(earlier) if earlier >= self.most_rows)
                && row.sampling.top_k != Some(0)
        };
        require!(rows.iter().all(is_within));
        let mut checked = Vec::new();
        for (&kind, tables) in self.layers.iter().zip(cache) {
            let height = tables[0].dim(0)?;
            let (widths, dtype) = match kind {
                Cache::State([first, second]) => ([first, if second == 0 { first } else { second }], DType::F32),
                _ => ([self.heads.key_width(); 2], kernels.precision()),
            };
            require!(tables.iter().zip(widths).all(|(it, width)| it.dims() == [height, width] && it.dtype() == dtype));
            let has_room = |row: &DecodeRow| match (kind, row.pages_in(kind)) {
                (Cache::State(_), _) => (row.state as usize) < height,
                (_, pages) => {
                    row.position / PAGE < pages.len() && pages.iter().all(|&it| (it as usize) < height / PAGE)
                }
            };
            if !checked.contains(&(kind, height)) {
                require!(rows.iter().all(has_room));
                checked.push((kind, height));
            }
        }
        (self.cache, self.rows) = (cache.into(), rows);
        kernels.gpu().map_or(Ok(()), |gpu| gpu.upload_batch(self))
    }

    /// Lets go of the cache. With no rows, a step changes nothing but its own buffers.
    pub fn clear(&mut self, kernels: &dyn Kernels) -> Result<()> {
        self.fill(kernels, &[], Vec::new())
    }

    /// Starts to read back what the step has drawn. The next step may start before that is done.
    pub fn start_reading(&self, kernels: &dyn Kernels) -> Result<PendingTokens> {
        if let Some(gpu) = kernels.gpu() {
            return gpu.download_batch(self).map(PendingTokens);
        }
        let fields = self.sampled.narrow(0, 0, self.rows.len())?.flatten_all()?.to_vec1()?;
        let notes = self.notes.as_ref().map_or(Ok(Vec::new()), |notes| notes.flatten_all()?.to_vec1())?;
        Ok(PendingTokens(Box::new(Step::new(&fields, notes, Duration::ZERO))))
    }
}

/// What a step comes to.
pub struct Step {
    pub tokens: Vec<SampledToken>,
    pub notes: Vec<u32>,
    /// How long a GPU worked, from the batch's upload until it sent these.
    pub time: Duration,
}

impl Step {
    pub(crate) fn new(fields: &[f32], notes: Vec<u32>, time: Duration) -> Self {
        Self { tokens: fields.chunks(SampledToken::FIELDS).map(SampledToken::from_fields).collect(), notes, time }
    }
}

/// A step's tokens, on their way to the host.
pub struct PendingTokens(Box<dyn Download>);

impl PendingTokens {
    pub fn wait(self) -> Result<Step> {
        self.0.wait()
    }
}

pub trait Download {
    fn wait(self: Box<Self>) -> Result<Step>;
}

impl Download for Step {
    fn wait(self: Box<Self>) -> Result<Step> {
        Ok(*self)
    }
}
