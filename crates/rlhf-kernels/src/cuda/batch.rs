//! A decoding batch on the GPU: one upload for a step, and one download, both through pinned memory.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, result, sys};
use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{Pointer, address};
use super::logits::{DRAW_WORDS, draw_words};
use crate::decode::Download;
use crate::layout::cached;
use crate::workspace::split_floats;
use crate::{Cache, DecodeBatch, DecodeRow, Draw, SampledToken, Step, Token, require};

/// As in `decode.cuh`.
const DRAWN: u32 = 1 << 31;
const PADDING: u32 = u32::MAX;
/// The addresses of a layer's keys and values.
const LAYER_WORDS: usize = 4;
/// Besides its draw: its token, its position, the starts of its two lists of pages, and its state.
const ROW_WORDS: usize = 5;

pub struct Uploaded {
    /// Each layer's addresses; then for all rows their draws, and each of their other words; then the pages.
    pub words: Tensor,
    /// Attention's results for each split.
    pub splits: Tensor,
    /// The newest is last. A step's is free again once its tokens have been read.
    staging: Mutex<Vec<Arc<Staging>>>,
}

/// Where each part of `words` starts.
pub struct Parts {
    pub draws: Pointer,
    pub positions: Pointer,
    /// `Batch` in `decode.cuh`.
    pub batch: [u64; 5],
}

impl Uploaded {
    pub fn of<'a>(cuda: &Cuda, batch: &'a DecodeBatch) -> Result<&'a Self> {
        let own = cached(&batch.uploaded, || {
            let words =
                batch.layers.len() * LAYER_WORDS + batch.most_rows * (DRAW_WORDS + ROW_WORDS + 2 * batch.most_pages);
            let splits = cuda.empty(split_floats(batch.heads, batch.most_rows), DType::F32)?;
            Ok(Box::new(Self { words: cuda.empty(words, DType::U32)?, splits, staging: Mutex::default() }))
        })?;
        own.downcast_ref().ok_or_else(|| candle_core::Error::msg("the batch is another device's"))
    }

    pub fn parts(&self, batch: &DecodeBatch, layer: usize) -> Result<Parts> {
        require!(layer < batch.layers.len());
        let start = address(&self.words)?;
        let draws = start + (4 * batch.layers.len() * LAYER_WORDS) as u64;
        let starts = match batch.layers[layer] {
            Cache::Pages | Cache::Latent => 2,
            Cache::Window(_) => 3,
            Cache::State(_) => 4,
        };
        let [tokens, positions, starts, pages] =
            [0, 1, starts, ROW_WORDS].map(|column| draws + (4 * batch.most_rows * (DRAW_WORDS + column)) as u64);
        let batch = [tokens, positions, starts, pages, start + (4 * layer * LAYER_WORDS) as u64];
        Ok(Parts { draws: Pointer(draws), positions: Pointer(positions), batch })
    }

    /// `Batch`, for a layer that must have pages.
    pub fn pages(&self, batch: &DecodeBatch, layer: usize) -> Result<[u64; 5]> {
        require!(!matches!(batch.layers.get(layer), Some(Cache::State(_))));
        Ok(self.parts(batch, layer)?.batch)
    }
}

fn encode(batch: &DecodeBatch) -> Result<Vec<u32>> {
    let addresses: Vec<u64> = batch.cache.iter().flatten().map(address).collect::<Result<_>>()?;
    let mut words: Vec<u32> = addresses.into_iter().flat_map(bytemuck::cast::<u64, [u32; 2]>).collect();
    words.resize(batch.layers.len() * LAYER_WORDS, 0);
    let rows = || batch.rows.iter().map(Some).chain(std::iter::repeat(None)).take(batch.most_rows);
    let draw = |(row, at): (usize, Option<&DecodeRow>)| {
        at.map_or([0; DRAW_WORDS], |at| draw_words(Draw { row, uniform: at.uniform, sampling: at.sampling }))
    };
    words.extend(rows().enumerate().flat_map(draw));
    words.extend(rows().map(|row| match row.map_or(Token::Known(0), |row| row.token) {
        Token::Known(token) => token & !DRAWN,
        Token::Drawn(earlier) => DRAWN | earlier as u32,
    }));
    words.extend(rows().map(|row| row.map_or(0, |row| row.position as u32)));
    let mut pages = Vec::<u32>::new();
    let mut start = |own: &[u32]| {
        pages.extend(own);
        (pages.len() - own.len()) as u32
    };
    words.extend(rows().map(|row| row.map_or(PADDING, |row| start(&row.pages))));
    words.extend(rows().map(|row| row.map_or(PADDING, |row| start(&row.window_pages))));
    words.extend(rows().map(|row| row.map_or(PADDING, |row| row.state)));
    words.extend(pages);
    Ok(words)
}

/// Pinned memory for a step: its draws, its notes, and then its words.
struct Staging {
    start: usize,
    started: CudaEvent,
    /// After the last copy that uses the memory.
    done: CudaEvent,
}

impl Staging {
    fn new(cuda: &Cuda, bytes: usize) -> Result<Self> {
        let event = || cuda.stream.context().new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT)).w();
        let started = event()?;
        let done = event()?;
        // SAFETY: the context is bound, and the memory is written before it is read.
        Ok(Self { start: unsafe { result::malloc_host(bytes, 0) }.w()?.expose_provenance(), started, done })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // These fail only if the GPU has, which was reported.
        let _ = self.done.synchronize();
        // SAFETY: `new` allocated it, and no copy uses it any more.
        let _ = unsafe { result::free_host(self.start as _) };
    }
}

fn note_count(batch: &DecodeBatch) -> usize {
    batch.notes.as_ref().map_or(0, Tensor::elem_count)
}

pub fn upload(cuda: &Cuda, batch: &DecodeBatch) -> Result<()> {
    let uploaded = Uploaded::of(cuda, batch)?;
    let words = encode(batch)?;
    let drawn_bytes = 4 * (batch.sampled.elem_count() + note_count(batch));
    require!(words.len() <= uploaded.words.elem_count());
    let mut pool = uploaded.staging.lock().unwrap_or_else(PoisonError::into_inner);
    cuda.stream.context().bind_to_thread().w()?;
    let staging = match pool.iter().position(|staging| Arc::strong_count(staging) == 1 && staging.done.is_complete()) {
        Some(free) => pool.remove(free),
        None => Staging::new(cuda, drawn_bytes + 4 * uploaded.words.elem_count())?.into(),
    };
    let source = (staging.start + drawn_bytes) as *mut u32;
    let target = address(&uploaded.words)?;
    staging.started.record(&cuda.stream).w()?;
    // SAFETY: both sides have room for the words. Nothing else uses the staging memory, nor will until `done`.
    let copy = unsafe {
        source.copy_from_nonoverlapping(words.as_ptr(), words.len());
        sys::cuMemcpyHtoDAsync_v2(target, source.cast(), 4 * words.len(), cuda.stream.cu_stream())
    };
    staging.done.record(&cuda.stream).w()?;
    pool.push(staging);
    copy.result().w()
}

pub fn download(cuda: &Cuda, batch: &DecodeBatch) -> Result<Box<dyn Download>> {
    let pool = Uploaded::of(cuda, batch)?.staging.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(staging) = pool.last().filter(|staging| Arc::strong_count(staging) == 1).cloned() else {
        candle_core::bail!("a step's tokens are read once")
    };
    let counts = [batch.rows.len() * SampledToken::FIELDS, note_count(batch)];
    cuda.stream.context().bind_to_thread().w()?;
    for ((source, count), after) in [&batch.sampled].into_iter().chain(&batch.notes).zip(counts).zip([0, counts[0]]) {
        let target = staging.start + 4 * after;
        let stream = cuda.stream.cu_stream();
        // SAFETY: both sides have room for so many, and nothing reads the staging memory until `done`.
        unsafe { sys::cuMemcpyDtoHAsync_v2(target as _, address(source)?, 4 * count, stream) }.result().w()?;
    }
    staging.done.record(&cuda.stream).w()?;
    Ok(Box::new(Leaving { staging, counts }))
}

struct Leaving {
    staging: Arc<Staging>,
    /// Of the draws' fields, and of the notes.
    counts: [usize; 2],
}

impl Download for Leaving {
    fn wait(self: Box<Self>) -> Result<Step> {
        let Staging { start, started, done } = &*self.staging;
        let [fields, notes] = self.counts;
        done.synchronize().w()?;
        // SAFETY: the copies have written so many, and no other starts while this holds the staging memory.
        let (fields, notes) =
            unsafe { std::slice::from_raw_parts(*start as *const u32, fields + notes) }.split_at(fields);
        let time = Duration::from_secs_f32(started.elapsed_ms(done).w()?.max(0.0) / 1e3);
        Ok(Step::new(bytemuck::cast_slice(fields), notes.into(), time))
    }
}
