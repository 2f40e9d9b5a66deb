//! The cases for the operations of a decode step. Every batch has one row of padding.

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};
use rand::Rng;
use rand::seq::SliceRandom;

use super::inputs::SOFT_CAP;
use super::{CheckInputs, Results};
use crate::{
    Activation, CacheKind, CacheQkv, CapturedStep, DecodeBatch, DecodeRow, Heads, InputToken, Kernels, MAX_NGRAM,
    NgramHash, NormKind, NormWeights, Op, PAGE_SIZE, Qkv, Rotation, SampledToken, Sampling,
};

pub const ROWS: usize = 5;
pub const PADDED: usize = ROWS + 1;
const VOCABULARY: usize = 50;
/// The number of pages in the KV cache, which has two layers.
const PAGES: usize = 8;

/// Returns rows that each end in a page of their own. The first has a single token, and the second has `max_pages`
/// pages.
fn rows(inputs: &mut CheckInputs, max_pages: usize) -> Vec<DecodeRow> {
    let mut last_pages: Vec<u32> = (0..PAGES as u32).collect();
    last_pages.shuffle(&mut inputs.rng);
    let mut rows = Vec::new();
    for index in 0..ROWS {
        let position = inputs.size(match index {
            0 => 0..1,
            1 => (max_pages - 1) * PAGE_SIZE..max_pages * PAGE_SIZE,
            _ => 0..max_pages * PAGE_SIZE,
        });
        let mut page_table =
            |last: u32| inputs.rows(position / PAGE_SIZE, PAGES).iter().copied().chain([last]).collect();
        let pages = page_table(last_pages[index]);
        let window_pages = page_table(last_pages[index + 1]);
        let state = last_pages[index + 2];
        let token = InputToken::Known(inputs.size(0..VOCABULARY) as u32);
        let uniform = inputs.rng.random();
        let previous = std::array::from_fn(|back| ((position + 7 * back) % VOCABULARY) as u32);
        rows.push(DecodeRow {
            token,
            previous,
            position,
            pages,
            window_pages,
            state,
            uniform,
            sampling: Sampling::GREEDY,
        });
    }
    rows
}

/// Returns a filled batch for two layers. The second layer's cache is of this `kind`.
pub fn batch(
    kernels: &dyn Kernels,
    inputs: &mut CheckInputs,
    kind: CacheKind,
    max_pages: usize,
) -> Result<DecodeBatch> {
    let heads = Heads { window: None, ..kind.heads().unwrap_or(Heads::new(1, 1, 8)) };
    let routes = Tensor::arange(0_u32, 7, kernels.device())?;
    let mut batch = DecodeBatch::new(kernels, &[CacheKind::Pages(heads), kind], [PADDED + 2, max_pages], Some(routes))?;
    let mut table = || inputs.activations(&[PAGES * PAGE_SIZE, heads.key_width()], 2.0);
    let first = [table()?, table()?];
    let keys = table()?;
    let second = match kind {
        CacheKind::State([width, 0]) => {
            let states = inputs.floats(&[PAGES, width], 2.0)?;
            [states.clone(), states]
        }
        CacheKind::State([first, second]) => {
            [inputs.floats(&[PAGES, first], 2.0)?, inputs.floats(&[PAGES, second], 1.0)?]
        }
        CacheKind::Keys(_) => [keys.clone(), keys],
        _ => [keys, table()?],
    };
    let cache = [first, second];
    batch.fill(kernels, &cache, rows(inputs, max_pages))?;
    Ok(batch)
}

pub fn any_batch(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Result<DecodeBatch> {
    batch(kernels, inputs, CacheKind::Pages(Heads::new(1, 1, 8)), 3)
}

/// Returns a batch whose second layer has a sliding window if the heads do. Otherwise it has an MLA cache in one round
/// in four.
fn attention_batch(
    kernels: &dyn Kernels,
    inputs: &mut CheckInputs,
    heads: Heads,
    max_pages: usize,
) -> Result<DecodeBatch> {
    let is_latent = heads.window.is_none() && inputs.round % 4 == 1;
    let kind = if is_latent { CacheKind::Keys(heads) } else { CacheKind::Pages(heads) };
    batch(kernels, inputs, kind, max_pages)
}

pub fn zeros(kernels: &dyn Kernels, width: usize) -> Result<Tensor> {
    Ok(Tensor::zeros((PADDED, width), kernels.precision(), kernels.device())?)
}

pub fn unpadded_rows(x: &Tensor) -> Result<Tensor> {
    Ok(x.narrow(0, 0, ROWS)?)
}

pub fn embed(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let mut batch = any_batch(kernels, inputs)?;
    let width = inputs.hidden(1..200);
    let x = zeros(kernels, width)?;
    let table = inputs.activations(&[VOCABULARY, width], 1.0)?;
    let positions = inputs.round_bit(1).then(|| inputs.activations(&[3 * PAGE_SIZE, width], 1.0)).transpose()?;
    // Some rows take the token that the previous step sampled.
    let sampled = inputs.floats(batch.sampled.dims(), VOCABULARY as f32 - 1.0)?.abs()?.round()?;
    batch.sampled.slice_set(&sampled, 0, 0)?;
    let mut rows = batch.rows.clone();
    let cache = batch.tables.clone();
    rows[0].token = InputToken::Sampled(PADDED);
    rows[3].token = InputToken::Sampled(0);
    batch.fill(kernels, &cache, rows)?;
    // Every second round has the middle of the table, as a tensor-parallel rank would.
    let first = inputs.round % 2 * VOCABULARY / 4;
    let table = table.narrow(0, first, VOCABULARY - 2 * first)?;
    kernels.decode(&Op::Embed { x: x.clone(), table, first, positions }, &batch)?;
    Ok(vec![unpadded_rows(&x)?])
}

pub fn embed_ngrams(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let mut batch = any_batch(kernels, inputs)?;
    batch.sampled.slice_set(&batch.sampled.ones_like()?, 0, 0)?;
    let mut rows = batch.rows.clone();
    rows[3].token = InputToken::Sampled(0);
    // One row is two tokens past an end token.
    let end_token = rows[1].previous[1];
    batch.fill(kernels, &batch.tables.clone(), rows)?;

    let longest = [3, 2, MAX_NGRAM, 3][inputs.round % 4];
    let multipliers = (0..longest).map(|_| inputs.rng.random::<u64>() >> 8).collect();
    let head_sizes: Vec<usize> = (0..2 * (longest - 1)).map(|_| inputs.size(20..90)).collect();
    let hash = NgramHash::new(multipliers, &head_sizes, end_token)?.into();
    // Every second round has the middle of the table, as a tensor-parallel rank would.
    let height: usize = head_sizes.iter().sum();
    let first = inputs.round % 2 * height / 4;
    let width = inputs.width(1..100);
    let table = inputs.activations(&[height - 2 * first, width], 1.0)?;
    let out = zeros(kernels, head_sizes.len() * width)?;
    kernels.decode(&Op::EmbedNgrams { out: out.clone(), table, first, hash }, &batch)?;
    Ok(vec![unpadded_rows(&out)?])
}

pub fn cache_qkv(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let mut heads = inputs.heads();
    if inputs.tries_all_heads() && inputs.round % 4 == 3 {
        heads.size = 2 * inputs.size(1..50);
    }
    let batch = attention_batch(kernels, inputs, heads, 3)?;
    let [queries, keys, _] = heads.widths();
    let fused = inputs.activations(&[PADDED, queries + 2 * keys], 2.0)?;
    let part = |start, width| {
        fused.narrow(1, start, width).and_then(|x| if inputs.round_bit(0) { x.contiguous() } else { Ok(x) })
    };
    let projected = Qkv { query: part(0, queries)?, key: part(queries, keys)?, value: part(queries + keys, keys)? };
    let mut biases = [None, None, None];
    if inputs.round % 4 != 1 {
        for (bias, width) in biases.iter_mut().zip(heads.widths()) {
            *bias = Some(inputs.floats(&[width], 1.0)?);
        }
    }
    let has_norms = inputs.round_bit(0);
    let rotates = inputs.round % 4 != 2;
    let (offset, half) = if inputs.round % 4 == 1 { (1.0, heads.size.div_ceil(8)) } else { (0.0, heads.size / 2) };
    let mut norm = || {
        anyhow::Ok(NormWeights {
            kind: NormKind::Rms,
            epsilon: 0.1,
            weight: inputs.floats(&[heads.size], 1.0)?,
            bias: None,
            offset,
            groups: 1,
        })
    };
    let head_norms = has_norms.then_some([norm()?, norm()?]);
    let angles = inputs.floats(&[PADDED, half], 9.0)?;
    let op = CacheQkv {
        query: zeros(kernels, queries)?,
        cache: 1,
        projected,
        biases,
        head_norms,
        rotation: rotates.then_some(Rotation { cos: angles.cos()?, sin: angles.sin()?, head_size: heads.size }),
    };
    kernels.decode(&Op::CacheQkv(op.clone().into()), &batch)?;
    Ok([unpadded_rows(&op.query)?].into_iter().chain(batch.tables.into_iter().flatten()).collect())
}

/// Among four rounds, one has a context of over 4,000 tokens, one has a GQA group that needs two thread blocks, and two
/// have sinks.
pub fn attend_paged(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let mut all = inputs.all_heads();
    let max_pages = if inputs.model.is_some() { 256 } else { [131, 4, 13, 9][inputs.round % 4] };
    match inputs.round % 4 {
        _ if inputs.model.is_some() => {}
        // The first is MLA's head size, and the second is not a multiple of the kernels' load width.
        1 if inputs.tries_all_heads() => all.extend([Heads::new(3, 1, 576), Heads::new(2, 2, 42)]),
        // The first is the size of Gemma 4's global heads. Neither has a kernel on tensor cores.
        2 if inputs.tries_all_heads() => {
            all.extend([Heads::new(8, 1, 512), Heads { soft_cap: Some(SOFT_CAP), ..Heads::new(2, 1, 24) }])
        }
        3 => all[0].query = 19 * all[0].key,
        _ => {}
    }
    let attend = |heads: Heads| {
        let batch = attention_batch(kernels, inputs, heads, max_pages)?;
        let out = zeros(kernels, heads.query_width())?;
        let sinks = inputs.round_bit(0).then(|| inputs.floats(&[heads.query], 5.0)).transpose()?;
        let query = inputs.activations(out.dims(), if heads.size > 256 { 0.5 } else { 2.0 })?;
        kernels.decode(&Op::AttendPaged { out: out.clone(), query, cache: 1, sinks }, &batch)?;
        unpadded_rows(&out)
    };
    all.into_iter().map(attend).collect()
}

pub fn concatenate(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let batch = any_batch(kernels, inputs)?;
    let [heads, width] = [inputs.size(1..5), inputs.width(4..90)];
    let x = inputs.activations(&[PADDED, heads, width, 2], 1.0)?;
    let by_head = inputs.activations(&[heads, PADDED, width], 1.0)?.transpose(0, 1)?;
    let parts = vec![x.flatten_from(2)?.narrow(2, 1, width)?, x.narrow(3, 1, 1)?.squeeze(3)?, by_head];
    let out = zeros(kernels, heads * 3 * width)?.reshape((PADDED, heads, ()))?;
    kernels.decode(&Op::Concatenate { out: out.clone(), parts }, &batch)?;
    Ok(vec![out])
}

/// Checks the gated activation with the two halves of one matrix as its inputs.
pub fn activate(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let batch = any_batch(kernels, inputs)?;
    let width = inputs.model_size(|model| model.intermediate, 1..400);
    let out = zeros(kernels, width)?;
    let halves = inputs.activations(&[PADDED, 2 * width], 4.0)?.chunk(2, 1)?;
    let x = halves[0].clone();
    let up = Some(halves[1].clone());
    kernels.decode(&Op::Activate { activation: Activation::Silu, out: out.clone(), x, up }, &batch)?;
    Ok(vec![unpadded_rows(&out)?])
}

/// Samples from the first two rows of `logits`, which must have at least three.
pub fn sample(
    kernels: &dyn Kernels,
    inputs: &mut CheckInputs,
    logits: &Tensor,
    sampling: Sampling,
) -> Result<Vec<SampledToken>> {
    let mut batch = any_batch(kernels, inputs)?;
    let mut rows = batch.rows[..2].to_vec();
    let cache = batch.tables.clone();
    rows[0].sampling = sampling;
    rows[1].sampling = Sampling { top_p: 0.8, ..sampling };
    batch.fill(kernels, &cache, rows)?;
    kernels.decode(&Op::Sample { logits: logits.narrow(0, 0, 3)? }, &batch)?;
    let output = batch.start_reading(kernels)?.wait()?;
    ensure!(output.routes.into_iter().eq(0..7), "a decode step's routes did not reach the host");
    Ok(output.tokens)
}

/// Counts the values that differ between replaying a CUDA graph and launching the same kernels one by one. A fault in
/// those kernels therefore does not count against the graph.
pub fn recording(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let mut batch = any_batch(kernels, inputs)?;
    let width = inputs.hidden(1..200);
    let cache = batch.tables.clone();
    let x = zeros(kernels, width)?;
    let c = zeros(kernels, width)?;
    let ops = [
        Op::Embed { x: x.clone(), table: inputs.activations(&[VOCABULARY, width], 1.0)?, first: 0, positions: None },
        Op::Matmul { c: c.clone(), a: x, b: inputs.activations(&[width, width], 1.0)?.into() },
    ];
    batch.clear(kernels)?;
    let captured = CapturedStep::new(kernels, &ops, &batch)?;
    let step = |_| {
        batch.fill(kernels, &cache, rows(inputs, 3))?;
        captured.replay(kernels, &batch)?;
        let replayed = unpadded_rows(&c)?.force_contiguous()?;
        for op in &ops {
            kernels.decode(op, &batch)?;
        }
        Ok(replayed.ne(&unpadded_rows(&c)?)?.to_dtype(DType::F32)?.sum_all()?)
    };
    (0..2).map(step).collect()
}
