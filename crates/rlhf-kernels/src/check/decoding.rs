//! The cases for the operations of a decoding step. Every batch has a row of padding.

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};
use rand::Rng;
use rand::seq::SliceRandom;

use super::{Inputs, Results};
use crate::{
    Activation, Cache, CacheQkv, DecodeBatch, DecodeRow, Heads, Kernels, NormKind, NormWeights, Op, PAGE, Qkv,
    Recording, Rotation, SampledToken, Sampling, Step, Token,
};

pub const ROWS: usize = 5;
pub const PADDED: usize = ROWS + 1;
const VOCABULARY: usize = 50;
/// In the cache, which has two layers.
const PAGES: usize = 8;

/// Rows that end in pages of their own. One has a single token, and one is long enough for `longest` pages.
fn rows(s: &mut Inputs, longest: usize) -> Vec<DecodeRow> {
    let mut last_pages: Vec<u32> = (0..PAGES as u32).collect();
    last_pages.shuffle(&mut s.rng);
    let row = |at: usize| {
        let position = s.size([0..1, (longest - 1) * PAGE..longest * PAGE, 0..longest * PAGE][at.min(2)].clone());
        let mut pages = |last: u32| s.rows(position / PAGE, PAGES).iter().copied().chain([last]).collect();
        let (pages, window_pages, state) = (pages(last_pages[at]), pages(last_pages[at + 1]), last_pages[at + 2]);
        let token = Token::Known(s.size(0..VOCABULARY) as u32);
        DecodeRow { token, position, pages, window_pages, state, uniform: s.rng.random(), sampling: Sampling::GREEDY }
    };
    (0..ROWS).map(row).collect()
}

/// The second layer's cache is of this `kind`.
pub fn batch(kernels: &dyn Kernels, s: &mut Inputs, heads: Heads, kind: Cache, longest: usize) -> Result<DecodeBatch> {
    let notes = Tensor::arange(0_u32, 7, kernels.device())?;
    let mut batch = DecodeBatch::new(kernels, heads, &[Cache::Pages, kind], [PADDED + 2, longest], Some(notes))?;
    let mut table = || s.activations(&[PAGES * PAGE, heads.key_width()], 2.0);
    let first = [table()?, table()?];
    let keys = table()?;
    let second = match kind {
        Cache::State([inputs, 0]) => s.floats(&[PAGES, inputs], 2.0).map(|table| [table.clone(), table])?,
        Cache::State([inputs, state]) => [s.floats(&[PAGES, inputs], 2.0)?, s.floats(&[PAGES, state], 1.0)?],
        Cache::Latent => [keys.clone(), keys],
        _ => [keys, table()?],
    };
    let cache = [first, second];
    batch.fill(kernels, &cache, rows(s, longest))?;
    Ok(batch)
}

pub fn any_batch(kernels: &dyn Kernels, s: &mut Inputs) -> Result<DecodeBatch> {
    batch(kernels, s, Heads::new(1, 1, 8), Cache::Pages, 3)
}

/// With a window if the heads have one, and else latent in one round of four.
fn attention_batch(kernels: &dyn Kernels, s: &mut Inputs, heads: Heads, longest: usize) -> Result<DecodeBatch> {
    let kind = heads.window.map_or(if s.round % 4 == 1 { Cache::Latent } else { Cache::Pages }, Cache::Window);
    batch(kernels, s, heads, kind, longest)
}

pub fn zeros(kernels: &dyn Kernels, width: usize) -> Result<Tensor> {
    Ok(Tensor::zeros((PADDED, width), kernels.precision(), kernels.device())?)
}

pub fn real_rows(x: &Tensor) -> Result<Tensor> {
    Ok(x.narrow(0, 0, ROWS)?)
}

pub fn embed(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let mut batch = any_batch(kernels, s)?;
    let width = s.hidden(1..200);
    let x = zeros(kernels, width)?;
    let table = s.activations(&[VOCABULARY, width], 1.0)?;
    let positions = s.option(1).then(|| s.activations(&[3 * PAGE, width], 1.0)).transpose()?;
    // Some rows take what the step before has drawn.
    let drawn = s.floats(batch.sampled.dims(), VOCABULARY as f32 - 1.0)?.abs()?.round()?;
    batch.sampled.slice_set(&drawn, 0, 0)?;
    let mut rows = batch.rows.clone();
    let cache = batch.cache.clone();
    (rows[0].token, rows[3].token) = (Token::Drawn(PADDED), Token::Drawn(0));
    batch.fill(kernels, &cache, rows)?;
    // Every second round has the middle of the table, as a rank would.
    let first = s.round % 2 * VOCABULARY / 4;
    let table = table.narrow(0, first, VOCABULARY - 2 * first)?;
    kernels.decode(&Op::Embed { x: x.clone(), table, first, positions }, &batch)?;
    Ok(vec![real_rows(&x)?])
}

pub fn cache_qkv(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let mut heads = s.heads();
    if s.tries_all_heads() && s.round % 4 == 3 {
        heads.size = 2 * s.size(1..50);
    }
    let batch = attention_batch(kernels, s, heads, 3)?;
    let [queries, keys, _] = heads.widths();
    let joint = s.activations(&[PADDED, queries + 2 * keys], 2.0)?;
    let part =
        |start, width| joint.narrow(1, start, width).and_then(|x| if s.option(0) { x.contiguous() } else { Ok(x) });
    let projected = Qkv { query: part(0, queries)?, key: part(queries, keys)?, value: part(queries + keys, keys)? };
    let [of_query, of_key, of_value] =
        heads.widths().map(|width| (s.round % 4 != 1).then(|| s.floats(&[width], 1.0)).transpose());
    let has_norms = s.option(0);
    let rotates = s.round % 4 != 2;
    let (offset, half) = if s.round % 4 == 1 { (1.0, heads.size.div_ceil(8)) } else { (0.0, heads.size / 2) };
    let mut norm = || {
        anyhow::Ok(NormWeights {
            kind: NormKind::Rms,
            epsilon: 0.1,
            weight: s.floats(&[heads.size], 1.0)?,
            bias: None,
            offset,
        })
    };
    let head_norms = has_norms.then_some([norm()?, norm()?]);
    let angles = s.floats(&[PADDED, half], 9.0)?;
    let op = CacheQkv {
        query: zeros(kernels, queries)?,
        layer: 1,
        projected,
        biases: [of_query?, of_key?, of_value?],
        head_norms,
        rotation: rotates.then_some(Rotation { cos: angles.cos()?, sin: angles.sin()?, head_size: heads.size }),
    };
    kernels.decode(&Op::CacheQkv(op.clone().into()), &batch)?;
    Ok([real_rows(&op.query)?].into_iter().chain(batch.cache.into_iter().flatten()).collect())
}

/// Of four rounds, one has a context of over 4,000 tokens, one a group that takes two blocks, and two have sinks.
pub fn attend_paged(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let mut all = s.all_heads();
    let longest = if s.model.is_some() { 256 } else { [131, 4, 13, 9][s.round % 4] };
    match s.round % 4 {
        _ if s.model.is_some() => {}
        // A latent cache's size, and one that is no multiple of a chunk.
        1 if s.tries_all_heads() => all.extend([Heads::new(3, 1, 576), Heads::new(2, 2, 42)]),
        3 => all[0].query = 19 * all[0].key,
        _ => {}
    }
    let attend = |heads: Heads| {
        let batch = attention_batch(kernels, s, heads, longest)?;
        let out = zeros(kernels, heads.query_width())?;
        let sinks = s.option(0).then(|| s.floats(&[heads.query], 5.0)).transpose()?;
        let query = s.activations(out.dims(), if heads.size > 256 { 0.5 } else { 2.0 })?;
        kernels.decode(&Op::AttendPaged { out: out.clone(), query, layer: 1, sinks }, &batch)?;
        real_rows(&out)
    };
    all.into_iter().map(attend).collect()
}

pub fn concatenate(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let batch = any_batch(kernels, s)?;
    let [heads, width] = [s.size(1..5), s.width(4..90)];
    let x = s.activations(&[PADDED, heads, width, 2], 1.0)?;
    let by_head = s.activations(&[heads, PADDED, width], 1.0)?.transpose(0, 1)?;
    let parts = vec![x.flatten_from(2)?.narrow(2, 1, width)?, x.narrow(3, 1, 1)?.squeeze(3)?, by_head];
    let out = zeros(kernels, heads * 3 * width)?.reshape((PADDED, heads, ()))?;
    kernels.decode(&Op::Concatenate { out: out.clone(), parts }, &batch)?;
    Ok(vec![out])
}

/// On the halves of one matrix.
pub fn activate(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let batch = any_batch(kernels, s)?;
    let width = s.real(|model| model.intermediate, 1..400);
    let out = zeros(kernels, width)?;
    let halves = s.activations(&[PADDED, 2 * width], 4.0)?.chunk(2, 1)?;
    let x = halves[0].clone();
    let up = Some(halves[1].clone());
    kernels.decode(&Op::Activate { activation: Activation::Silu, out: out.clone(), x, up }, &batch)?;
    Ok(vec![real_rows(&out)?])
}

/// From two of the three or more rows of `logits`.
pub fn sample(kernels: &dyn Kernels, s: &mut Inputs, logits: &Tensor, sampling: Sampling) -> Result<Vec<SampledToken>> {
    let mut batch = any_batch(kernels, s)?;
    let mut rows = batch.rows[..2].to_vec();
    let cache = batch.cache.clone();
    rows[0].sampling = sampling;
    rows[1].sampling = Sampling { top_p: 0.8, ..sampling };
    batch.fill(kernels, &cache, rows)?;
    kernels.decode(&Op::Sample { logits: logits.narrow(0, 0, 3)? }, &batch)?;
    let Step { tokens, notes, .. } = batch.start_reading(kernels)?.wait()?;
    ensure!(notes.into_iter().eq(0..7), "a step's notes did not arrive");
    Ok(tokens)
}

/// How many values differ between replays and the same kernels launched one by one, so that no fault of theirs counts.
pub fn recording(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let mut batch = any_batch(kernels, s)?;
    let width = s.hidden(1..200);
    let cache = batch.cache.clone();
    let x = zeros(kernels, width)?;
    let c = zeros(kernels, width)?;
    let ops = [
        Op::Embed { x: x.clone(), table: s.activations(&[VOCABULARY, width], 1.0)?, first: 0, positions: None },
        Op::Matmul { c: c.clone(), a: x, b: s.activations(&[width, width], 1.0)?.into() },
    ];
    batch.clear(kernels)?;
    let recording = Recording::new(kernels, &ops, &batch)?;
    let step = |_| {
        batch.fill(kernels, &cache, rows(s, 3))?;
        recording.replay(kernels, &batch)?;
        let replayed = real_rows(&c)?.force_contiguous()?;
        ops.iter().try_for_each(|op| kernels.decode(op, &batch))?;
        Ok(replayed.ne(&real_rows(&c)?)?.to_dtype(DType::F32)?.sum_all()?)
    };
    (0..2).map(step).collect()
}
