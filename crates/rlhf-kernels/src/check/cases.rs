//! The case for each operation. A case calls only its own operation on the kernels under test, so a failure names the
//! faulty one.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rand::Rng;

use super::decoding::{self, attend_paged, cache_qkv, concatenate, embed, embed_ngrams, recording};
use super::experts::{
    add_groups, add_groups_backward, combine, combine_backward, dispatch, matmul_groups, matmul_groups_backward, route,
    route_backward,
};
use super::inputs::Logits;
use super::mamba::{selective_scan, selective_scan_backward};
use super::quantized::matmul_quantized;
use super::recurrent::{convolve, convolve_backward, delta_rule, delta_rule_backward};
use super::sparse::{attend_sparse, attend_sparse_backward, select_blocks};
use super::streams::{broadcast_streams, dot_streams, gated_mean};
use super::{CheckInputs, Results};
use crate::{
    Activation, AdamStep, AttentionOutput, Heads, Kernels, NormGradients, NormKind, NormWeights, Op,
    PositionTemperature, Qkv, Rope, Rotation, SampleRequest, SampledToken, Sampling, Segments, TokenGradient,
    TokenStats, TopRequest,
};

pub struct Case {
    pub operation: &'static str,
    pub run: fn(&dyn Kernels, &mut CheckInputs) -> Results,
}

macro_rules! cases {
    ($($operation:ident)*) => { &[$(Case { operation: stringify!($operation), run: $operation }),*] };
}

pub const CASES: &[Case] = cases! {
    matmul matmul_add copy add add_rows gather scatter_add scatter norm norm_backward rotation rotate activate
    activate_backward attend attend_backward attend_paged token_stats token_stats_backward sample sum_squares adamw
    embed cache_qkv concatenate recording sink sink_backward route route_backward dispatch matmul_groups
    matmul_groups_backward add_groups add_groups_backward combine combine_backward convolve convolve_backward
    delta_rule delta_rule_backward top_tokens matmul_quantized selective_scan selective_scan_backward gated_mean
    broadcast_streams dot_streams embed_ngrams select_blocks attend_sparse attend_sparse_backward
};

/// Collects one field of each row into a tensor.
fn column<T>(rows: &[T], field: impl Fn(&T) -> f32) -> Result<Tensor> {
    Ok(Tensor::from_iter(rows.iter().map(field), &Device::Cpu)?)
}

fn matmul(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let mut results = Vec::new();
    for [a, b] in inputs.gemm_operands()? {
        results.push(kernels.matmul(&a, &b.into(), inputs.result_type())?);
    }
    Ok(results)
}

fn matmul_add(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let mut results = Vec::new();
    for [a, b] in inputs.gemm_operands()? {
        let c = inputs.floats(&[a.dim(0)?, b.dim(1)?], 9.0)?.to_dtype(inputs.result_type())?;
        kernels.matmul_add(&c, 0.5, &a, &b.into())?;
        results.push(c);
    }
    Ok(results)
}

fn copy(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let shape = [inputs.size(1..30), inputs.hidden(1..200)];
    let wide = inputs.floats(&shape, 9.0)?;
    let narrow = inputs.activations(&shape, 9.0)?;
    Ok(vec![kernels.convert(&wide, kernels.precision())?, kernels.convert(&narrow, DType::F32)?])
}

fn add(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let shape = [inputs.size(1..300), inputs.hidden(1..200)];
    let x = inputs.activations(&shape, 1.0)?;
    let y = if inputs.round_bit(1) { inputs.floats(&shape[1..], 1.0)? } else { inputs.activations(&shape, 1.0)? };
    kernels.add(&x, &y)?;
    Ok(vec![x])
}

fn add_rows(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let shape = [inputs.size(if inputs.round_bit(1) { 1100..1500 } else { 1..33 }), inputs.hidden(1..100)];
    let sum = inputs.floats(&shape[1..], 1.0)?;
    kernels.add_rows(&sum, &inputs.activations(&shape, 1.0)?)?;
    Ok(vec![sum])
}

fn gather(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let count = inputs.size(1..300);
    let width = inputs.hidden(1..200);
    Ok(vec![kernels.gather(&inputs.weights(&[50, width])?, &inputs.rows(count, 50))?])
}

fn scatter_add(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let count = inputs.size(1..300);
    let width = inputs.hidden(1..200);
    let table = inputs.floats(&[50, width], 1.0)?.to_dtype(inputs.result_type())?;
    kernels.scatter_add(&table, &inputs.rows(count, 40), &inputs.activations(&[count, width], 1.0)?)?;
    Ok(vec![table])
}

fn scatter(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let count = inputs.size(1..300);
    let width = inputs.hidden(1..200);
    let table = inputs.activations(&[count + 9, width], 1.0)?;
    kernels.scatter(&table, &(7..7 + count).rev().collect(), &inputs.activations(&[count, width], 1.0)?)?;
    Ok(vec![table])
}

/// Calls `work` with a norm, its input, and in some rounds a residual.
fn with_norm(
    inputs: &mut CheckInputs,
    work: impl FnOnce(&mut CheckInputs, &NormWeights, Tensor, Option<&Tensor>) -> Results,
) -> Results {
    let is_layer = inputs.round_bit(1);
    let is_wide = inputs.round % 4 == 1 || inputs.round % 8 == 2;
    let (rows, heads, width) = match inputs.model {
        Some(model) if inputs.round.is_multiple_of(4) => (inputs.size(1..300), model.heads.query, model.heads.size),
        Some(model) => (inputs.size(1..300), 1, model.hidden),
        None if is_wide => (37, 1, inputs.width(2100..2400)),
        None => (inputs.size(1..300), inputs.size(2..5), inputs.width(4..200)),
    };
    // Every second round has separate weights for each head.
    let groups = if inputs.round_bit(0) { 1 } else { heads };
    let weight = inputs.floats(&[groups * width], 1.0)?;
    let bias = inputs.floats(&[groups * width], 1.0)?;
    let kind = if is_layer { NormKind::Layer } else { NormKind::Rms };
    let x = (inputs.activations(&[rows, heads * width], 3.0)? + 0.5)?;
    let residual = inputs.activations(&[rows, heads * width], 1.0)?;
    let offset = if inputs.round_bit(0) { 1.0 } else { 0.0 };
    let residual = (inputs.round_bit(0) == is_layer).then_some(&residual);
    work(
        inputs,
        &NormWeights { kind, epsilon: 0.1, weight, bias: is_layer.then_some(bias), offset, groups },
        x,
        residual,
    )
}

fn norm(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    with_norm(inputs, |_, norm, x, residual| Ok(vec![kernels.norm(&x, residual, norm)?, x]))
}

fn norm_backward(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    with_norm(inputs, |inputs, norm, x, d_residual| {
        let d = inputs.activations(x.dims(), 1.0)?;
        let width = norm.weight.dims();
        let d_weight = inputs.floats(width, 1.0)?;
        let d_bias = inputs.floats(width, 1.0)?;
        let gradients = NormGradients { weight: Some(&d_weight), bias: norm.bias.is_some().then_some(&d_bias) };
        kernels.norm_backward(&d, d_residual, &x, norm, gradients)?;
        Ok(vec![d, d_weight, d_bias])
    })
}

fn rotation(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let tokens = inputs.size(1..100);
    let half = inputs.model_size(|model| model.heads.size / 2, 1..70);
    let mut rope = Rope { factor: 1.2, ..Rope::new(inputs.floats(&[half], 1.0)?, 2 * half) };
    if inputs.round_bit(1) {
        rope.delay = 9000;
        rope.temperature = PositionTemperature { beta: 0.1, period: 8192 };
    }
    let Rotation { cos, sin, .. } = kernels.rotation(&rope, &inputs.rows(tokens, 130_000))?;
    Ok(vec![cos, sin])
}

fn rotate(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let tokens = inputs.size(1..100);
    let heads = inputs.size(1..9);
    let half = inputs.model_size(|model| model.heads.size / 2, 1..70);
    let head_size = 2 * half + if inputs.round.is_multiple_of(3) { 0 } else { 24 };
    let x = inputs.activations(&[tokens, heads * head_size], 1.0)?;
    let angles = inputs.floats(&[tokens, half], 9.0)?;
    let rotation = Rotation { cos: angles.cos()?, sin: angles.sin()?, head_size };
    kernels.rotate(&x, &rotation, inputs.round_bit(1))?;
    let step = inputs.activations(x.dims(), 1.0)?;
    kernels.decode(&Op::Rotate { x: step.clone(), rotation }, &decoding::any_batch(kernels, inputs)?)?;
    Ok(vec![x, step])
}

/// Calls `work` with each activation, `x`, the output's gradient `d` and perhaps `up`. It tries small inputs, and
/// inputs that overflow the exponential.
fn with_activations(
    inputs: &mut CheckInputs,
    work: impl Fn(Activation, Tensor, Tensor, Option<Tensor>) -> Results,
) -> Results {
    let shape = [inputs.size(1..50) | 1, inputs.model_size(|model| model.intermediate, 1..400)];
    let rare = [Activation::Sigmoid, Activation::Linear(0.6), Activation::Clamped(0.75)][inputs.round % 3];
    let mut results = Vec::new();
    let without_sigmoid = match inputs.round % 4 {
        0 => [Activation::ReluSquared, Activation::SoftCap(3.0)],
        1 => [Activation::Relu, Activation::SoftCapSlope(3.0)],
        2 => [Activation::SignedRoot, Activation::SoftCap(30.0)],
        _ => [Activation::SignedRoot, Activation::ReluSquared],
    };
    for activation in [Activation::Silu, Activation::GeluTanh, rare].into_iter().chain(without_sigmoid) {
        for scale in [4.0, 200.0] {
            let up = if inputs.round_bit(1) { Some(inputs.activations(&shape, 1.0)?) } else { None };
            let x = inputs.activations(&shape, scale)?;
            let d = inputs.activations(&shape, 1.0)?;
            results.extend(work(activation, x, d, up)?);
        }
    }
    Ok(results)
}

fn activate(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let mut results =
        with_activations(inputs, |activation, x, _, up| Ok(vec![kernels.activate(activation, &x, up.as_ref())?]))?;
    results.extend(decoding::activate(kernels, inputs)?);
    Ok(results)
}

fn activate_backward(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    with_activations(inputs, |activation, x, d, up| {
        kernels.activate_backward(activation, &d, &x, up.as_ref())?;
        Ok([d].into_iter().chain(up).collect())
    })
}

/// Calls `work` with a packed batch for each of the round's heads.
fn with_packed_batches(
    inputs: &mut CheckInputs,
    work: impl Fn(&mut CheckInputs, Qkv, Heads, Segments) -> Results,
) -> Results {
    let mut results = Vec::new();
    for heads in inputs.all_heads() {
        let segments = inputs.segments();
        let tokens = segments[segments.len() - 1].rows.end;
        let input = inputs.qkv(heads, tokens, tokens)?;
        results.extend(work(inputs, input, heads, segments)?);
    }
    Ok(results)
}

fn attend(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let attend = |_: &mut CheckInputs, input: Qkv, heads: Heads, segments: Segments| {
        let attended = kernels.attend(&input, heads, &segments)?;
        Ok(vec![attended.output, attended.log_sum_exp])
    };
    let mut results = with_packed_batches(inputs, attend)?;
    let heads = inputs.heads();
    let segments = inputs.continuations();
    let tokens = segments[segments.len() - 1].rows.end;
    let input = inputs.qkv(heads, tokens, tokens)?;
    results.extend(attend(inputs, input, heads, segments)?);
    Ok(results)
}

fn attend_backward(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    with_packed_batches(inputs, |inputs, input, heads, segments| {
        let attended = inputs.reference.attend(&input, heads, &segments)?;
        let d = inputs.activations(input.query.dims(), 2.0)?;
        let d = kernels.attend_backward(&d, &input, &attended, heads, &segments)?;
        Ok(vec![d.query, d.key, d.value])
    })
}

/// Returns a result of attention, and sinks for it. In some rounds the log-sum-exp is a transposed view, as the GPU's
/// fast kernels leave it.
fn attended(inputs: &mut CheckInputs) -> Result<(AttentionOutput, Tensor)> {
    let tokens = inputs.size(1..70);
    let heads = inputs.size(1..9);
    let size = inputs.width(1..130);
    let log_sum_exp = if inputs.round_bit(1) {
        inputs.floats(&[heads, tokens], 4.0)?.t()?
    } else {
        inputs.floats(&[tokens, heads], 4.0)?
    };
    Ok((
        AttentionOutput { output: inputs.activations(&[tokens, heads * size], 2.0)?, log_sum_exp },
        inputs.floats(&[heads], 4.0)?,
    ))
}

fn sink(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let (attended, sinks) = attended(inputs)?;
    let AttentionOutput { output, log_sum_exp } = kernels.sink(attended, &sinks)?;
    Ok(vec![output, log_sum_exp])
}

fn sink_backward(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let (attended, sinks) = attended(inputs)?;
    let d = inputs.activations(attended.output.dims(), 1.0)?;
    let sum = inputs.floats(sinks.dims(), 1.0)?;
    kernels.sink_backward(&d, &inputs.reference.sink(attended, &sinks)?, &sinks, &sum)?;
    Ok(vec![sum])
}

fn token_stats(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let Logits { logits, targets, temperature } = inputs.logits()?;
    let stats = kernels.token_stats(&logits, &targets, temperature)?;
    let fields: [fn(&TokenStats) -> f32; 4] = [|t| t.log_prob, |t| t.entropy, |t| t.sum_pi_squared, |t| t.log_sum_exp];
    fields.map(|field| column(&stats, field)).into_iter().collect()
}

fn token_stats_backward(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let Logits { logits, targets, temperature } = inputs.logits()?;
    let stats = inputs.reference.token_stats(&logits, &targets, temperature)?;
    // The entropy's gradient is scaled up, so that errors at tokens other than the target exceed the tolerance.
    let scale = logits.dim(1)? as f32 / 100.0;
    let row = |(stats, &target)| TokenGradient {
        target,
        stats,
        d_log_prob: inputs.rng.random(),
        d_entropy: scale * inputs.rng.random::<f32>(),
    };
    let rows: Vec<TokenGradient> = stats.into_iter().zip(&*targets).map(row).collect();
    Ok(vec![kernels.token_stats_backward(logits, &rows, temperature)?])
}

fn sample(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let Logits { logits, temperature, .. } = inputs.logits()?;
    // Rounding creates ties.
    let logits = if inputs.round_bit(1) { logits.round()? } else { logits };
    let top_k = Some(inputs.size(2..50));
    let limits = [(None, 1.0), (top_k, 1.0), (None, 0.9), (top_k, 0.3), (Some(1 << 20), 1.0)];
    let mut samplings = Vec::from(limits.map(|(top_k, top_p)| Sampling { temperature, top_k, top_p }));
    samplings.push(Sampling::GREEDY);
    let mut requests = Vec::new();
    for sampling in samplings {
        for row in [2, 0, 2] {
            requests.push(SampleRequest { row, uniform: inputs.rng.random(), sampling });
        }
    }
    let mut sampled = kernels.sample(&logits, &requests)?;
    sampled.extend(decoding::sample(kernels, inputs, &logits, Sampling { temperature, top_k, top_p: 0.9 })?);
    // A token id is compared in two small parts, since the tolerance is relative to the largest value.
    let fields: [fn(&SampledToken) -> f32; 5] = [
        |t| (t.token / 256) as f32,
        |t| (t.token % 256) as f32,
        |t| t.stats.log_prob,
        |t| t.stats.entropy,
        |t| t.drawn_log_prob,
    ];
    fields.map(|field| column(&sampled, field)).into_iter().collect()
}

fn top_tokens(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let Logits { logits, temperature, .. } = inputs.logits()?;
    // Rounding creates ties.
    let logits = if inputs.round_bit(1) { logits.round()? } else { logits };
    let requests = [(2, 5), (0, 1)].map(|(row, count)| TopRequest { row, temperature, count });
    let top = kernels.top_tokens(&logits, &requests)?.concat();
    Ok(vec![
        column(&top, |(token, _)| (token / 256) as f32)?,
        column(&top, |(token, _)| (token % 256) as f32)?,
        column(&top, |&(_, log_prob)| log_prob)?,
    ])
}

fn sum_squares(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let small_count = inputs.width(1..50);
    let large_count = inputs.width(if inputs.round % 4 == 1 { 1_100_000..1_200_000 } else { 30_000..90_000 });
    let small = inputs.floats(&[small_count], 1.0)?;
    let large = inputs.floats(&[large_count], 1.0)?;
    kernels.sum_squares(&[&small, &large])?.into_iter().map(|sum| column(&[sum], |&sum| sum as f32)).collect()
}

fn adamw(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let count = inputs.model_size(|model| model.hidden * model.intermediate, 1..40_000);
    let weight = inputs.floats(&[count], 1.0)?;
    let gradient = inputs.floats(&[count], 1.0)?;
    let moments = [inputs.floats(&[count], 1.0)?, inputs.floats(&[count], 1.0)?.sqr()?];
    let step =
        AdamStep { gradient_scale: 0.7, betas: [0.9, 0.99], epsilon: 1e-3, decay: 0.99, rate: 0.1, v_correction: 0.3 };
    kernels.adamw(&weight, &gradient, &moments, &step)?;
    Ok([weight].into_iter().chain(moments).collect())
}
