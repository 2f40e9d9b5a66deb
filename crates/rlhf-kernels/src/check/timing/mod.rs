//! Times each kernel at a model's sizes, and reports the minimum FLOPs and memory traffic that it needs.

mod layers;

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::{CheckInputs, ModelShape, Sizes};
use crate::{
    Activation, AdamStep, CacheKind, CacheQkv, DecodeBatch, DecodeRow, Indices, InputToken, Kernels, NormGradients,
    NormKind, NormWeights, Op, PAGE_SIZE, Qkv, Quantization, Rope, SampleRequest, Sampling, Segment, Segments,
    TokenGradient, TopRequest, Weight,
};

/// The minimum duration of a measurement, in seconds.
const MIN_SECONDS: f64 = 0.05;
/// The length of each sequence in a micro-batch, and of each context in a decode step.
const SEQUENCE: usize = 1024;

pub struct Timing {
    pub seconds: f64,
    pub flops: f64,
    /// The memory traffic if each input is read once and each result is written once.
    pub bytes: f64,
}

/// Decides which kernels are timed, and receives their timings.
pub trait TimingSink {
    /// Offers one measurement, which runs only if `measure` is called. `variant` tells an operation's timings apart.
    fn offer(&mut self, operation: &str, variant: &str, measure: &dyn Fn() -> Result<Timing>) -> Result<()>;
}

/// Returns the seconds that one call of `work` takes, after a first call that loads its kernels.
pub fn seconds_for(kernels: &dyn Kernels, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut mean_seconds = |calls: usize| {
        let started = Instant::now();
        for _ in 0..calls {
            work()?;
        }
        if let Some(gpu) = kernels.gpu() {
            gpu.synchronize()?;
        }
        Ok(started.elapsed().as_secs_f64() / calls as f64)
    };
    mean_seconds(1)?;
    let once = mean_seconds(1)?;
    if once < MIN_SECONDS { mean_seconds((MIN_SECONDS / once.max(1e-4)).ceil() as usize) } else { Ok(once) }
}

struct Timer<'a> {
    kernels: &'a dyn Kernels,
    model: ModelShape,
    tokens: usize,
    inputs: CheckInputs,
    timings: &'a mut dyn TimingSink,
}

/// Times the kernels for a micro-batch of `tokens` tokens. The logits have 1/8 as many rows, and a decode step 1/32.
/// The reference computes the inputs, so that a fast kernel runs only when it is timed.
pub fn time(kernels: &dyn Kernels, model: ModelShape, tokens: usize, timings: &mut dyn TimingSink) -> Result<()> {
    let mut timer =
        Timer { kernels, model, tokens, inputs: CheckInputs::new(kernels, 0, Sizes::Model(model)), timings };
    timer.gemms()?;
    timer.quantized_gemms()?;
    timer.attention()?;
    timer.row_operations()?;
    timer.logits()?;
    timer.decoding()?;
    timer.optimizer()?;
    timer.sinks()?;
    timer.experts()?;
    timer.recurrences()
}

impl Timer<'_> {
    /// Offers a timing of `work`. `moved` has one tensor of the right size for each that `work` reads, and for each
    /// that it writes.
    fn measure<T>(
        &mut self,
        operation: &str,
        variant: &str,
        flops: usize,
        moved: &[&Tensor],
        work: impl Fn(&dyn Kernels) -> candle_core::Result<T>,
    ) -> Result<()> {
        let bytes: usize = moved.iter().map(|x| x.elem_count() * x.dtype().size_in_bytes()).sum();
        let kernels = self.kernels;
        self.timings.offer(operation, variant, &|| {
            let seconds = seconds_for(kernels, || Ok(work(kernels).map(drop)?))?;
            Ok(Timing { seconds, flops: flops as f64, bytes: bytes as f64 })
        })
    }

    fn activations(&mut self, width: usize) -> Result<Tensor> {
        self.inputs.activations(&[self.tokens, width], 1.0)
    }

    fn gemms(&mut self) -> Result<()> {
        let ModelShape { hidden, intermediate, heads, .. } = self.model;
        let precision = self.kernels.precision();
        for (variant, inputs, outputs) in [
            ("queries", hidden, heads.query_width()),
            ("keys", hidden, heads.key_width()),
            ("up", hidden, intermediate),
            ("down", intermediate, hidden),
        ] {
            let x = self.activations(inputs)?;
            let d = self.activations(outputs)?;
            let sum = self.inputs.floats(&[outputs, inputs], 1.0)?;
            let weight = Weight::Dense(sum.to_dtype(precision)?.t()?);
            let saved_input = Weight::Dense(x.clone());
            let flops = 2 * self.tokens * inputs * outputs;
            self.measure("matmul", variant, flops, &[&x, weight.storage(), &d], |k| k.matmul(&x, &weight, precision))?;
            self.measure("matmul_add", variant, flops, &[&x, &d, &sum, &sum], |k| {
                k.matmul_add(&sum, 1.0, &d.t()?, &saved_input)
            })?;
        }
        Ok(())
    }

    /// Times the MLP's up-projection in each quantized format.
    fn quantized_gemms(&mut self) -> Result<()> {
        let ModelShape { hidden, intermediate, .. } = self.model;
        let precision = self.kernels.precision();
        let x = self.activations(hidden)?;
        let output = self.activations(intermediate)?;
        let matrix = self.inputs.floats(&[intermediate, hidden], 1.0)?.to_device(&Device::Cpu)?;
        let flops = 2 * self.tokens * hidden * intermediate;
        for (variant, format) in [("int8", Quantization::Int8), ("int4", Quantization::Int4)] {
            let weight = format.quantize(&matrix)?.to_device(self.kernels.device())?.t()?;
            let moved = [&x, weight.storage(), &output];
            self.measure("matmul_quantized", variant, flops, &moved, |k| k.matmul(&x, &weight, precision))?;
        }
        Ok(())
    }

    /// Times attention on sequences of the usual length, and on one sequence that fills the micro-batch, where
    /// attention is the largest cost.
    fn attention(&mut self) -> Result<()> {
        let heads = self.model.heads;
        let tokens = self.tokens;
        let input = self.inputs.qkv(heads, tokens, tokens)?;
        let moved = [&input.query, &input.key].repeat(2);
        for length in BTreeSet::from([SEQUENCE.min(tokens), tokens]) {
            let segment = |start: usize| Segment { rows: start..tokens.min(start + length), context: Vec::new() };
            let segments: Segments = (0..tokens).step_by(length).map(segment).collect();
            let product = 2 * segments.pairs(heads) * heads.query_width();
            let variant = format!("at {length}");
            self.measure("attend", &variant, 2 * product, &moved, |k| k.attend(&input, heads, &segments))?;
            let attended = self.inputs.reference.attend(&input, heads, &segments)?;
            let backward = |k: &dyn Kernels| k.attend_backward(&attended.output, &input, &attended, heads, &segments);
            self.measure("attend_backward", &variant, 4 * product, &moved.repeat(2), backward)?;
        }
        Ok(())
    }

    fn row_operations(&mut self) -> Result<()> {
        let ModelShape { hidden, intermediate, heads, .. } = self.model;
        let x = self.activations(hidden)?;
        let y = self.activations(hidden)?;
        let wide = self.inputs.floats(&[self.tokens, hidden], 1.0)?;
        let weight = self.inputs.floats(&[hidden], 1.0)?;
        let sum = self.inputs.floats(&[hidden], 1.0)?;
        let norm = NormWeights { kind: NormKind::Rms, epsilon: 1e-6, weight, bias: None, offset: 0.0, groups: 1 };
        let rows: Indices = (0..self.tokens).rev().collect();
        self.measure("copy", "", 0, &[&wide, &x], |k| k.copy(&x, &wide))?;
        self.measure("add", "", 0, &[&x; 3], |k| k.add(&x, &y))?;
        self.measure("add_rows", "", 0, &[&x], |k| k.add_rows(&sum, &x))?;
        self.measure("gather", "", 0, &[&x; 2], |k| k.gather(&x, &rows))?;
        self.measure("scatter", "", 0, &[&x; 2], |k| k.scatter(&x, &rows, &y))?;
        self.measure("scatter_add", "", 0, &[&x, &wide, &wide], |k| k.scatter_add(&wide, &rows, &x))?;
        self.measure("norm", "", 0, &[&x; 2], |k| k.norm(&x, None, &norm))?;
        let gradients = NormGradients { weight: Some(&sum), bias: None };
        self.measure("norm_backward", "", 0, &[&x; 3], |k| k.norm_backward(&y, None, &x, &norm, gradients))?;

        let query = self.activations(heads.query_width())?;
        let frequencies = self.inputs.floats(&[heads.size / 2], 1.0)?;
        let rope = Rope::new(frequencies, heads.size);
        let rotation = self.inputs.reference.rotation(&rope, &rows)?;
        self.measure("rotation", "", 0, &[&rotation.cos; 2], |k| k.rotation(&rope, &rows))?;
        self.measure("rotate", "", 0, &[&query; 2], |k| k.rotate(&query, &rotation, false))?;

        let gate = self.activations(intermediate)?;
        let up = self.activations(intermediate)?;
        let d = self.activations(intermediate)?;
        let silu = Activation::Silu;
        self.measure("activate", "", 0, &[&gate; 3], |k| k.activate(silu, &gate, Some(&up)))?;
        // Repeating this in place would shrink the gradients into subnormal numbers, which slow a CPU, so they start at
        // zero.
        up.zero_set()?;
        d.zero_set()?;
        self.measure("activate_backward", "", 0, &[&gate; 5], |k| k.activate_backward(silu, &d, &gate, Some(&up)))
    }

    fn logits(&mut self) -> Result<()> {
        let ModelShape { hidden, vocabulary, .. } = self.model;
        let rows = self.tokens.div_ceil(8);
        let x = self.inputs.activations(&[rows, hidden], 0.2)?;
        let head = Weight::Dense(self.inputs.activations(&[vocabulary, hidden], 0.2)?.t()?);
        let logits = self.inputs.reference.matmul(&x, &head, DType::F32)?;
        let targets = self.inputs.rows(rows, vocabulary);
        let flops = 2 * rows * hidden * vocabulary;
        self.measure("matmul", "logits", flops, &[head.storage(), &logits], |k| k.matmul(&x, &head, DType::F32))?;
        self.measure("token_stats", "", 0, &[&logits], |k| k.token_stats(&logits, &targets, 1.0))?;
        for (variant, top_p) in [("", 1.0), ("top-p", 0.9)] {
            let sampling = Sampling { temperature: 1.0, top_k: None, top_p };
            let requests: Vec<SampleRequest> =
                (0..rows).map(|row| SampleRequest { row, uniform: 0.5, sampling }).collect();
            self.measure("sample", variant, 0, &[&logits], |k| k.sample(&logits, &requests))?;
        }
        let requests = Vec::from_iter((0..rows).map(|row| TopRequest { row, temperature: 1.0, count: 5 }));
        self.measure("top_tokens", "", 0, &[&logits], |k| k.top_tokens(&logits, &requests))?;
        let gradient = |(stats, &target)| TokenGradient { target, stats, d_log_prob: 1.0, d_entropy: 0.0 };
        let stats = self.inputs.reference.token_stats(&logits, &targets, 1.0)?;
        let rows: Vec<TokenGradient> = stats.into_iter().zip(&*targets).map(gradient).collect();
        let d = logits.to_dtype(x.dtype())?;
        self.measure("token_stats_backward", "", 0, &[&logits, &d], |k| {
            k.token_stats_backward(logits.clone(), &rows, 1.0)
        })
    }

    fn decoding(&mut self) -> Result<()> {
        let ModelShape { hidden, heads, .. } = self.model;
        let count = self.tokens.div_ceil(32);
        let pages = SEQUENCE / PAGE_SIZE;
        let projected = self.inputs.qkv(heads, count, count)?;
        let Qkv { query, key, value } = self.inputs.qkv(heads, count, count * SEQUENCE)?;
        let row = |row: usize| {
            let pages = (row * pages..(row + 1) * pages).map(|page| page as u32).collect();
            let token = InputToken::Known(row as u32);
            let position = SEQUENCE - 1;
            let window_pages = Vec::new();
            let previous = Default::default();
            DecodeRow {
                token,
                previous,
                position,
                pages,
                window_pages,
                state: 0,
                uniform: 0.5,
                sampling: Sampling::GREEDY,
            }
        };
        let mut batch = DecodeBatch::new(self.kernels, &[CacheKind::Pages(heads)], [count, pages], None)?;
        batch.fill(self.kernels, &[[key.clone(), value]], (0..count).map(row).collect())?;

        let x = self.inputs.activations(&[count, hidden], 1.0)?;
        let embed = Op::Embed { x: x.clone(), table: x.copy()?, first: 0, positions: None };
        let written = [&query, &projected.key, &projected.value].repeat(2);
        let write = CacheQkv {
            query: query.clone(),
            cache: 0,
            projected: projected.clone(),
            biases: [None, None, None],
            head_norms: None,
            rotation: None,
        };
        let attend = Op::AttendPaged { out: query.copy()?, query: query.clone(), cache: 0, sinks: None };
        for (op, moved) in [(embed, vec![&x; 2]), (Op::CacheQkv(write.into()), written), (attend, vec![&key; 2])] {
            self.measure(op.name(), "", 0, &moved, |k| k.decode(&op, &batch))?;
        }
        Ok(())
    }

    fn optimizer(&mut self) -> Result<()> {
        // This is the size of several matrices, since one would stay in a GPU's cache.
        let count = self.model.hidden * self.model.intermediate * self.tokens.div_ceil(2048);
        let weight = self.inputs.floats(&[count], 1.0)?;
        let gradient = self.inputs.floats(&[count], 1.0)?;
        let moments = [self.inputs.floats(&[count], 1.0)?, self.inputs.floats(&[count], 1.0)?.sqr()?];
        let step = AdamStep {
            gradient_scale: 1.0,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            decay: 1.0,
            rate: 1e-6,
            v_correction: 1.0,
        };
        self.measure("sum_squares", "", 0, &[&gradient], |k| k.sum_squares(&[&gradient]))?;
        self.measure("adamw", "", 0, &[&weight; 7], |k| k.adamw(&weight, &gradient, &moments, &step))
    }
}
