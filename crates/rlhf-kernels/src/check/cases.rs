//! A case for each operation. Each calls only its own, so that a fault names it.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rand::Rng;

use super::decoding::{self, attend_paged, cache_qkv, concatenate, embed, recording};
use super::experts::{
    add_groups, add_groups_backward, combine, combine_backward, dispatch, matmul_groups, matmul_groups_backward, route,
    route_backward,
};
use super::recurrent::{convolve, convolve_backward, delta_rule, delta_rule_backward};
use super::{Inputs, Results};
use crate::{
    Activation, AdamStep, Attended, Draw, Heads, Kernels, NormGradients, NormKind, NormWeights, Qkv, Rope, Rotation,
    SampledToken, Sampling, Segments, TokenGradient, TokenStats, TopRequest,
};

pub struct Case {
    pub operation: &'static str,
    pub run: fn(&dyn Kernels, &mut Inputs) -> Results,
}

macro_rules! cases {
    ($($operation:ident)*) => { &[$(Case { operation: stringify!($operation), run: $operation }),*] };
}

pub const CASES: &[Case] = cases! {
    matmul matmul_add copy add add_rows gather scatter_add scatter norm norm_backward rotation rotate activate
    activate_backward attend attend_backward attend_paged token_stats token_stats_backward sample sum_squares adamw
    embed cache_qkv concatenate recording sink sink_backward route route_backward dispatch matmul_groups
    matmul_groups_backward add_groups add_groups_backward combine combine_backward convolve convolve_backward
    delta_rule delta_rule_backward top_tokens
};

fn column<T>(rows: &[T], field: impl Fn(&T) -> f32) -> Result<Tensor> {
    Ok(Tensor::from_iter(rows.iter().map(field), &Device::Cpu)?)
}

fn matmul(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let mut results = Vec::new();
    for [a, b] in s.products()? {
        results.push(kernels.matmul(&a, &b.into(), s.result_type())?);
    }
    Ok(results)
}

fn matmul_add(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let mut results = Vec::new();
    for [a, b] in s.products()? {
        let c = s.floats(&[a.dim(0)?, b.dim(1)?], 9.0)?.to_dtype(s.result_type())?;
        kernels.matmul_add(&c, 0.5, &a, &b.into())?;
        results.push(c);
    }
    Ok(results)
}

fn copy(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let shape = [s.size(1..30), s.hidden(1..200)];
    let wide = s.floats(&shape, 9.0)?;
    let narrow = s.activations(&shape, 9.0)?;
    Ok(vec![kernels.convert(&wide, kernels.precision())?, kernels.convert(&narrow, DType::F32)?])
}

fn add(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let shape = [s.size(1..300), s.hidden(1..200)];
    let x = s.activations(&shape, 1.0)?;
    kernels.add(&x, &if s.option(1) { s.floats(&shape[1..], 1.0)? } else { s.activations(&shape, 1.0)? })?;
    Ok(vec![x])
}

fn add_rows(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let shape = [s.size(if s.option(1) { 1100..1500 } else { 1..33 }), s.hidden(1..100)];
    let sum = s.floats(&shape[1..], 1.0)?;
    kernels.add_rows(&sum, &s.activations(&shape, 1.0)?)?;
    Ok(vec![sum])
}

fn gather(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let count = s.size(1..300);
    let width = s.hidden(1..200);
    Ok(vec![kernels.gather(&s.weights(&[50, width])?, &s.rows(count, 50))?])
}

fn scatter_add(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let count = s.size(1..300);
    let width = s.hidden(1..200);
    let table = s.floats(&[50, width], 1.0)?.to_dtype(s.result_type())?;
    kernels.scatter_add(&table, &s.rows(count, 40), &s.activations(&[count, width], 1.0)?)?;
    Ok(vec![table])
}

fn scatter(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let count = s.size(1..300);
    let width = s.hidden(1..200);
    let table = s.activations(&[count + 9, width], 1.0)?;
    kernels.scatter(&table, &(7..7 + count).rev().collect(), &s.activations(&[count, width], 1.0)?)?;
    Ok(vec![table])
}

/// Gives `work` a norm, its input, and a residual in some rounds.
fn with_norm(
    s: &mut Inputs,
    work: impl FnOnce(&mut Inputs, &NormWeights, Tensor, Option<&Tensor>) -> Results,
) -> Results {
    let is_layer = s.option(1);
    let is_wide = s.round % 4 == 1 || s.round % 8 == 2;
    let (rows, runs, width) = match s.model {
        Some(model) if s.round.is_multiple_of(4) => (s.size(1..300), model.heads.query, model.heads.size),
        Some(model) => (s.size(1..300), 1, model.hidden),
        None if is_wide => (37, 1, s.width(2100..2400)),
        None => (s.size(1..300), s.size(1..4), s.width(4..200)),
    };
    let weight = s.floats(&[width], 1.0)?;
    let bias = s.floats(&[width], 1.0)?;
    let kind = if is_layer { NormKind::Layer } else { NormKind::Rms };
    let x = (s.activations(&[rows, runs * width], 3.0)? + 0.5)?;
    let residual = s.activations(&[rows, runs * width], 1.0)?;
    let offset = if s.option(0) { 1.0 } else { 0.0 };
    let residual = (s.option(0) == is_layer).then_some(&residual);
    work(s, &NormWeights { kind, epsilon: 0.1, weight, bias: is_layer.then_some(bias), offset }, x, residual)
}

fn norm(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    with_norm(s, |_, norm, x, residual| Ok(vec![kernels.norm(&x, residual, norm)?, x]))
}

fn norm_backward(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    with_norm(s, |s, norm, x, d_residual| {
        let d = s.activations(x.dims(), 1.0)?;
        let width = norm.weight.dims();
        let d_weight = s.floats(width, 1.0)?;
        let d_bias = s.floats(width, 1.0)?;
        let gradients = NormGradients { weight: Some(&d_weight), bias: norm.bias.is_some().then_some(&d_bias) };
        kernels.norm_backward(&d, d_residual, &x, norm, gradients)?;
        Ok(vec![d, d_weight, d_bias])
    })
}

fn rotation(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let tokens = s.size(1..100);
    let half = s.real(|model| model.heads.size / 2, 1..70);
    let rope = Rope { frequencies: s.floats(&[half], 1.0)?, factor: 1.2, head_size: 2 * half };
    let Rotation { cos, sin, .. } = kernels.rotation(&rope, &s.rows(tokens, 130_000))?;
    Ok(vec![cos, sin])
}

fn rotate(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let tokens = s.size(1..100);
    let heads = s.size(1..9);
    let half = s.real(|model| model.heads.size / 2, 1..70);
    let head_size = 2 * half + if s.round.is_multiple_of(3) { 0 } else { 24 };
    let x = s.activations(&[tokens, heads * head_size], 1.0)?;
    let angles = s.floats(&[tokens, half], 9.0)?;
    kernels.rotate(&x, &Rotation { cos: angles.cos()?, sin: angles.sin()?, head_size }, s.option(1))?;
    Ok(vec![x])
}

/// Gives `work` each activation, on small inputs and on ones that overflow its exponential.
fn with_activations(s: &mut Inputs, work: impl Fn(Activation, [Tensor; 2], Option<Tensor>) -> Results) -> Results {
    let shape = [s.size(1..50) | 1, s.real(|model| model.intermediate, 1..400)];
    let mut results = Vec::new();
    let rarer = [Activation::Sigmoid, Activation::Linear(0.6), Activation::Clamped(0.75)][s.round % 3];
    for (activation, scale) in
        [Activation::Silu, Activation::GeluTanh, rarer].into_iter().flat_map(|a| [(a, 4.0), (a, 200.0)])
    {
        let up = s.option(1).then(|| s.activations(&shape, 1.0)).transpose()?;
        results.extend(work(activation, [s.activations(&shape, scale)?, s.activations(&shape, 1.0)?], up)?);
    }
    Ok(results)
}

fn activate(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let separate =
        with_activations(s, |activation, [x, _], up| Ok(vec![kernels.activate(activation, &x, up.as_ref())?]));
    Ok([separate?, decoding::activate(kernels, s)?].concat())
}

fn activate_backward(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    with_activations(s, |activation, [x, d], up| {
        kernels.activate_backward(activation, &d, &x, up.as_ref())?;
        Ok([d].into_iter().chain(up).collect())
    })
}

fn with_packs(s: &mut Inputs, work: impl Fn(&mut Inputs, Qkv, Heads, Segments) -> Results) -> Results {
    let mut results = Vec::new();
    for heads in s.all_heads() {
        let segments = s.segments();
        let tokens = segments[segments.len() - 1].rows.end;
        let input = s.qkv(heads, tokens, tokens)?;
        results.extend(work(s, input, heads, segments)?);
    }
    Ok(results)
}

fn attend(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let attend = |_: &mut Inputs, input: Qkv, heads: Heads, segments: Segments| {
        let attended = kernels.attend(&input, heads, &segments)?;
        Ok(vec![attended.output, attended.log_sum_exp])
    };
    let mut results = with_packs(s, attend)?;
    let heads = s.heads();
    let segments = s.continuations();
    let tokens = segments[segments.len() - 1].rows.end;
    let input = s.qkv(heads, tokens, tokens)?;
    results.extend(attend(s, input, heads, segments)?);
    Ok(results)
}

fn attend_backward(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    with_packs(s, |s, input, heads, segments| {
        let attended = s.reference.attend(&input, heads, &segments)?;
        let d = s.activations(input.query.dims(), 2.0)?;
        let d = kernels.attend_backward(&d, &input, &attended, heads, &segments)?;
        Ok(vec![d.query, d.key, d.value])
    })
}

/// With sinks for it. In some rounds the sums are a transposed view, as a GPU's fast kernels leave them.
fn attended(s: &mut Inputs) -> Result<(Attended, Tensor)> {
    let tokens = s.size(1..70);
    let heads = s.size(1..9);
    let size = s.width(1..130);
    let log_sum_exp =
        if s.option(1) { s.floats(&[heads, tokens], 4.0)?.t()? } else { s.floats(&[tokens, heads], 4.0)? };
    Ok((Attended { output: s.activations(&[tokens, heads * size], 2.0)?, log_sum_exp }, s.floats(&[heads], 4.0)?))
}

fn sink(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (attended, sinks) = attended(s)?;
    let Attended { output, log_sum_exp } = kernels.sink(attended, &sinks)?;
    Ok(vec![output, log_sum_exp])
}

fn sink_backward(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (attended, sinks) = attended(s)?;
    let d = s.activations(attended.output.dims(), 1.0)?;
    let sum = s.floats(sinks.dims(), 1.0)?;
    kernels.sink_backward(&d, &s.reference.sink(attended, &sinks)?, &sinks, &sum)?;
    Ok(vec![sum])
}

fn token_stats(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (logits, targets, temperature) = s.logits()?;
    let stats = kernels.token_stats(&logits, &targets, temperature)?;
    let fields: [fn(&TokenStats) -> f32; 4] = [|t| t.log_prob, |t| t.entropy, |t| t.sum_pi_squared, |t| t.log_sum_exp];
    fields.map(|field| column(&stats, field)).into_iter().collect()
}

fn token_stats_backward(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (logits, targets, temperature) = s.logits()?;
    let stats = s.reference.token_stats(&logits, &targets, temperature)?;
    // Large enough that the tokens which are not targets count.
    let scale = logits.dim(1)? as f32 / 100.0;
    let row = |(stats, &target)| TokenGradient {
        target,
        stats,
        d_log_prob: s.rng.random(),
        d_entropy: scale * s.rng.random::<f32>(),
    };
    let rows: Vec<TokenGradient> = stats.into_iter().zip(&*targets).map(row).collect();
    Ok(vec![kernels.token_stats_backward(logits, &rows, temperature)?])
}

fn sample(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (logits, _, temperature) = s.logits()?;
    // Some rounds have ties.
    let logits = if s.option(1) { logits.round()? } else { logits };
    let top_k = Some(s.size(2..50));
    let limits = [(None, 1.0), (top_k, 1.0), (None, 0.9), (top_k, 0.3), (Some(1 << 20), 1.0)];
    let ways =
        limits.map(|(top_k, top_p)| Sampling { temperature, top_k, top_p }).into_iter().chain([Sampling::GREEDY]);
    let draws = ways.flat_map(|sampling| [2, 0, 2].map(|row| Draw { row, uniform: s.rng.random(), sampling }));
    let mut sampled = kernels.sample(&logits, &draws.collect::<Vec<_>>())?;
    sampled.extend(decoding::sample(kernels, s, &logits, Sampling { temperature, top_k, top_p: 0.9 })?);
    let fields: [fn(&SampledToken) -> f32; 5] = [
        |t| (t.token / 256) as f32,
        |t| (t.token % 256) as f32,
        |t| t.stats.log_prob,
        |t| t.stats.entropy,
        |t| t.drawn_log_prob,
    ];
    fields.map(|field| column(&sampled, field)).into_iter().collect()
}

fn top_tokens(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (logits, _, temperature) = s.logits()?;
    // Some rounds have ties.
    let logits = if s.option(1) { logits.round()? } else { logits };
    let requests = [(2, 5), (0, 1)].map(|(row, count)| TopRequest { row, temperature, count });
    let found = kernels.top_tokens(&logits, &requests)?.concat();
    Ok(vec![column(&found, |t| (t.0 / 256) as f32)?, column(&found, |t| (t.0 % 256) as f32)?, column(&found, |t| t.1)?])
}

fn sum_squares(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let large = if s.round % 4 == 1 { 1_100_000..1_200_000 } else { 30_000..90_000 };
    let [small, large] = [s.width(1..50), s.width(large)].map(|count| s.floats(&[count], 1.0));
    kernels.sum_squares(&[&small?, &large?])?.into_iter().map(|sum| column(&[sum], |&sum| sum as f32)).collect()
}

fn adamw(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let count = s.real(|model| model.hidden * model.intermediate, 1..40_000);
    let [weight, gradient, m, v] = [(); 4].map(|()| s.floats(&[count], 1.0));
    let weight = weight?;
    let moments = [m?, v?.sqr()?];
    let step =
        AdamStep { gradient_scale: 0.7, betas: [0.9, 0.99], epsilon: 1e-3, decay: 0.99, rate: 0.1, v_correction: 0.3 };
    kernels.adamw(&weight, &gradient?, &moments, &step)?;
    Ok([weight].into_iter().chain(moments).collect())
}
