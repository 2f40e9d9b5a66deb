//! The GPU's copy of a decode batch. Each step makes one upload and one download, both through pinned memory.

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
use crate::{
    CacheKind, DecodeBatch, DecodeOutput, DecodeRow, InputToken, MAX_NGRAM, SampleRequest, SampledToken, require,
};

/// This and `PADDING` must match the constants in `decode.cuh`.
const SAMPLED_FLAG: u32 = 1 << 31;
const PADDING: u32 = u32::MAX;
/// Each cache has two 64-bit addresses: those of its keys and its values.
const CACHE_WORDS: usize = 4;
/// Besides its sampling parameters, a row has its token, its position, the starts of its two page tables, its state
/// slot, and its previous tokens.
const ROW_WORDS: usize = 5 + (MAX_NGRAM - 1);

/// The device memory of a decode batch. Its addresses never change, so a CUDA graph can read it.
pub struct DeviceBatch {
    /// The encoded batch. It holds each cache's addresses, every row's sampling parameters, one array for each of
    /// the rows' other fields, and then the page tables.
    pub words: Tensor,
    /// The workspace for attention's partial results, one for each split of a context.
    pub splits: Tensor,
    /// The indexer's workspaces. None is freed before the batch, since a CUDA graph may hold its address.
    block_scores: Mutex<Vec<Tensor>>,
    /// The staging buffers, with the newest last. A buffer can be reused once its step's tokens have been read.
    staging: Mutex<Vec<Arc<StagingBuffer>>>,
}

/// Pointers into the encoded batch.
pub struct BatchPointers {
    pub draws: Pointer,
    pub positions: Pointer,
    /// `[rows, MAX_NGRAM - 1]`
    pub previous: Pointer,
    /// The fields of the `Batch` struct in `decode.cuh`.
    pub batch: [u64; 5],
}

impl DeviceBatch {
    /// Returns the device memory of `batch`, and allocates it on first use.
    pub fn of<'a>(cuda: &Cuda, batch: &'a DecodeBatch) -> Result<&'a Self> {
        let uploaded = cached(&batch.uploaded, || {
            let words =
                batch.kinds.len() * CACHE_WORDS + batch.max_rows * (DRAW_WORDS + ROW_WORDS + 2 * batch.max_pages);
            let paged = batch.kinds.iter().filter_map(|kind| kind.heads());
            let floats = paged.map(|heads| split_floats(heads, batch.max_rows)).max().unwrap_or(1);
            let splits = cuda.empty(floats, DType::F32)?;
            Ok(Box::new(Self {
                words: cuda.empty(words, DType::U32)?,
                splits,
                block_scores: Mutex::default(),
                staging: Mutex::default(),
            }))
        })?;
        uploaded.downcast_ref().ok_or_else(|| candle_core::Error::msg("the batch belongs to another device"))
    }

    /// Returns a workspace for the indexer's scores. It is allocated on first use, which comes before a step is captured.
    pub fn block_scores(&self, cuda: &Cuda, floats: usize) -> Result<Tensor> {
        let mut workspaces = self.block_scores.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(workspace) = workspaces.iter().find(|workspace| workspace.elem_count() >= floats) {
            return Ok(workspace.clone());
        }
        let workspace = cuda.empty(floats, DType::F32)?;
        workspaces.push(workspace.clone());
        Ok(workspace)
    }

    /// Returns the pointers that the kernels of one cache need.
    pub fn pointers(&self, batch: &DecodeBatch, cache: usize) -> Result<BatchPointers> {
        require!(cache < batch.kinds.len());
        let start = address(&self.words)?;
        let draws = start + (4 * batch.kinds.len() * CACHE_WORDS) as u64;
        // Each of the rows' fields is an array of words, in the order in which `encode` writes them.
        let field = |index: usize| draws + (4 * batch.max_rows * (DRAW_WORDS + index)) as u64;
        let tokens = field(0);
        let positions = field(1);
        let starts = match batch.kinds[cache] {
            CacheKind::State(_) => field(4),
            kind if kind.window().is_some() => field(3),
            _ => field(2),
        };
        let pages = field(ROW_WORDS);
        let tables = start + (4 * cache * CACHE_WORDS) as u64;
        Ok(BatchPointers {
            draws: Pointer(draws),
            positions: Pointer(positions),
            previous: Pointer(field(5)),
            batch: [tokens, positions, starts, pages, tables],
        })
    }

    /// Returns the kernels' `Batch` struct for an attention layer. Fails if the layer is recurrent.
    pub fn pages(&self, batch: &DecodeBatch, cache: usize) -> Result<[u64; 5]> {
        require!(!matches!(batch.kinds.get(cache), Some(CacheKind::State(_))));
        Ok(self.pointers(batch, cache)?.batch)
    }
}

/// Encodes a step's batch in the layout of [`DeviceBatch::words`]. Rows beyond the batch are padding.
fn encode(batch: &DecodeBatch) -> Result<Vec<u32>> {
    let addresses: Vec<u64> = batch.tables.iter().flatten().map(address).collect::<Result<_>>()?;
    let mut words: Vec<u32> = addresses.into_iter().flat_map(bytemuck::cast::<u64, [u32; 2]>).collect();
    words.resize(batch.kinds.len() * CACHE_WORDS, 0);
    let rows = || batch.rows.iter().map(Some).chain(std::iter::repeat(None)).take(batch.max_rows);
    let sampling_words = |(index, row): (usize, Option<&DecodeRow>)| match row {
        Some(row) => draw_words(SampleRequest { row: index, uniform: row.uniform, sampling: row.sampling }),
        None => [0; DRAW_WORDS],
    };
    words.extend(rows().enumerate().flat_map(sampling_words));
    words.extend(rows().map(|row| match row.map_or(InputToken::Known(0), |row| row.token) {
        InputToken::Known(token) => token & !SAMPLED_FLAG,
        InputToken::Sampled(earlier) => SAMPLED_FLAG | earlier as u32,
    }));
    words.extend(rows().map(|row| row.map_or(0, |row| row.position as u32)));
    let mut pages = Vec::<u32>::new();
    let mut append_pages = |page_table: &[u32]| {
        pages.extend(page_table);
        (pages.len() - page_table.len()) as u32
    };
    words.extend(rows().map(|row| row.map_or(PADDING, |row| append_pages(&row.pages))));
    words.extend(rows().map(|row| row.map_or(PADDING, |row| append_pages(&row.window_pages))));
    words.extend(rows().map(|row| row.map_or(PADDING, |row| row.state)));
    words.extend(rows().flat_map(|row| row.map(|row| row.previous).unwrap_or_default()));
    words.extend(pages);
    Ok(words)
}

/// The pinned host memory of one step. It holds the sampled tokens, the notes, and then the encoded batch.
struct StagingBuffer {
    start: usize,
    /// Recorded before the step's upload, to time the step.
    started: CudaEvent,
    /// Recorded after the last copy that uses this memory.
    done: CudaEvent,
}

impl StagingBuffer {
    fn new(cuda: &Cuda, bytes: usize) -> Result<Self> {
        let event = || cuda.stream.context().new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT)).w();
        let started = event()?;
        let done = event()?;
        // SAFETY: the context is bound, and the memory is written before it is read.
        Ok(Self { start: unsafe { result::malloc_host(bytes, 0) }.w()?.expose_provenance(), started, done })
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        // These calls fail only if the GPU has failed, which has already been reported.
        let _ = self.done.synchronize();
        // SAFETY: `new` allocated this memory, and no copy uses it any more.
        let _ = unsafe { result::free_host(self.start as _) };
    }
}

fn note_count(batch: &DecodeBatch) -> usize {
    batch.routes.as_ref().map_or(0, Tensor::elem_count)
}

/// Starts uploading a step's batch.
pub fn upload(cuda: &Cuda, batch: &DecodeBatch) -> Result<()> {
    let uploaded = DeviceBatch::of(cuda, batch)?;
    let words = encode(batch)?;
    let result_bytes = 4 * (batch.sampled.elem_count() + note_count(batch));
    require!(words.len() <= uploaded.words.elem_count());
    let mut pool = uploaded.staging.lock().unwrap_or_else(PoisonError::into_inner);
    cuda.stream.context().bind_to_thread().w()?;
    let staging = match pool.iter().position(|staging| Arc::strong_count(staging) == 1 && staging.done.is_complete()) {
        Some(free) => pool.remove(free),
        None => StagingBuffer::new(cuda, result_bytes + 4 * uploaded.words.elem_count())?.into(),
    };
    let source = (staging.start + result_bytes) as *mut u32;
    let target = address(&uploaded.words)?;
    staging.started.record(&cuda.stream).w()?;
    // SAFETY: both buffers are large enough for the words. Nothing else uses the staging memory until `done`.
    let copy = unsafe {
        source.copy_from_nonoverlapping(words.as_ptr(), words.len());
        sys::cuMemcpyHtoDAsync_v2(target, source.cast(), 4 * words.len(), cuda.stream.cu_stream())
    };
    staging.done.record(&cuda.stream).w()?;
    pool.push(staging);
    copy.result().w()
}

/// Starts downloading the results of the step that was uploaded last.
pub fn download(cuda: &Cuda, batch: &DecodeBatch) -> Result<Box<dyn Download>> {
    let pool = DeviceBatch::of(cuda, batch)?.staging.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(staging) = pool.last().filter(|staging| Arc::strong_count(staging) == 1).cloned() else {
        candle_core::bail!("a step's tokens are read once")
    };
    let token_words = batch.rows.len() * SampledToken::FIELDS;
    let note_words = note_count(batch);
    cuda.stream.context().bind_to_thread().w()?;
    let copy = |source: &Tensor, offset: usize, words: usize| {
        let target = staging.start + 4 * offset;
        let stream = cuda.stream.cu_stream();
        // SAFETY: both buffers hold this many words, and nothing reads the staging memory until `done`.
        unsafe { sys::cuMemcpyDtoHAsync_v2(target as _, address(source)?, 4 * words, stream) }.result().w()
    };
    copy(&batch.sampled, 0, token_words)?;
    if let Some(notes) = &batch.routes {
        copy(notes, token_words, note_words)?;
    }
    staging.done.record(&cuda.stream).w()?;
    Ok(Box::new(PendingDownload { staging, token_words, note_words }))
}

struct PendingDownload {
    staging: Arc<StagingBuffer>,
    token_words: usize,
    note_words: usize,
}

impl Download for PendingDownload {
    fn wait(self: Box<Self>) -> Result<DecodeOutput> {
        let StagingBuffer { start, started, done } = &*self.staging;
        done.synchronize().w()?;
        // SAFETY: the copies have written this many words, and no other copy starts while `self` holds the buffer.
        let words = unsafe { std::slice::from_raw_parts(*start as *const u32, self.token_words + self.note_words) };
        let (fields, notes) = words.split_at(self.token_words);
        let time = Duration::from_secs_f32(started.elapsed_ms(done).w()?.max(0.0) / 1e3);
        Ok(DecodeOutput::new(bytemuck::cast_slice(fields), notes.into(), time))
    }
}
