//! The reference implementation: each operation in plain candle operations. It is slow and short, and defines the
//! correct result.
//!
//! Each operation converts its inputs to float32, computes in float32, and rounds its results.

mod activation;
pub mod attention;
pub mod experts;
mod mamba;
mod recurrent;
mod sparse;
mod streams;

use candle_core::{D, DType, Device, Result, Tensor};

use crate::{
    Activation, AdamStep, AttentionOutput, BlockSelection, DeltaGradients, DeltaInput, DeltaParameterGradients,
    Divergence, Filter, Gradient, Heads, IndexerInput, Indices, Kernels, MambaGradients, MambaInput,
    MambaParameterGradients, NormGradients, NormKind, NormWeights, PageTables, Qkv, Rope, Rotation, Routes, Routing,
    SampleRequest, SampledToken, Scan, Segments, Stack, TokenGradient, TokenStats, TopRequest, TopTokens, Weight,
    require, to_host,
};

pub struct Reference {
    pub device: Device,
    pub precision: DType,
}

impl Reference {
    /// Returns a reference with the same device and precision as `kernels`.
    pub fn matching(kernels: &dyn Kernels) -> Self {
        Self { device: kernels.device().clone(), precision: kernels.precision() }
    }

    fn sample_one(&self, logits: &Tensor, request: &SampleRequest) -> Result<SampledToken> {
        let sampling = request.sampling;
        let temperature = sampling.stats_temperature();
        let row = logits.narrow(0, request.row, 1)?;
        let scaled = (row.squeeze(0)?.to_dtype(DType::F64)? / f64::from(temperature))?;
        let probs: Vec<f64> = log_softmax(&scaled)?.0.exp()?.to_vec1()?;
        let mass = |tokens: &[usize]| tokens.iter().map(|&token| probs[token]).sum::<f64>();
        // Returns the index at which the cumulative probability of `tokens` first exceeds a fraction of their total.
        let quantile = |tokens: &[usize], fraction: f64| {
            let mut remaining = fraction * mass(tokens);
            for (index, &token) in tokens.iter().enumerate() {
                remaining -= probs[token];
                if remaining < 0.0 {
                    return index;
                }
            }
            tokens.len() - 1
        };

        let mut kept: Vec<usize> = (0..probs.len()).collect();
        kept.sort_by(|&a, &b| probs[b].total_cmp(&probs[a]));
        let top_k = if sampling.temperature > 0.0 { sampling.top_k.unwrap_or(usize::MAX) } else { 1 };
        kept.truncate(top_k);
        kept.truncate(quantile(&kept, sampling.top_p.into()) + 1);
        kept.sort_unstable();
        let token = kept[quantile(&kept, request.uniform)];

        let stats = self.token_stats(&row, &[token as u32], temperature)?[0];
        Ok(SampledToken { token: token as u32, stats, drawn_log_prob: (probs[token] / mass(&kept)).ln() as f32 })
    }
}

impl Kernels for Reference {
    fn device(&self) -> &Device {
        &self.device
    }

    fn precision(&self) -> DType {
        self.precision
    }

    fn matmul(&self, a: &Tensor, b: &Weight, dtype: DType) -> Result<Tensor> {
        let rounded = |x: &Tensor| to_f32(&x.to_dtype(self.precision)?)?.contiguous();
        rounded(a)?.matmul(&rounded(&b.to_dense()?.to_device(&self.device)?)?)?.to_dtype(dtype)
    }

    fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Weight) -> Result<()> {
        self.add(c, &(self.matmul(a, b, DType::F32)? * f64::from(scale))?)
    }

    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        assign(to, from)
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        assign(x, &to_f32(x)?.broadcast_add(&to_f32(y)?)?)
    }

    fn add_rows(&self, sum: &Tensor, x: &Tensor) -> Result<()> {
        self.add(sum, &to_f32(x)?.sum(0)?)
    }

    fn gather(&self, table: &Tensor, rows: &Indices) -> Result<Tensor> {
        table.index_select(rows.tensor(&self.device)?, 0)?.to_dtype(self.precision)
    }

    fn scatter_add(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        assign(table, &to_f32(table)?.index_add(rows.tensor(&self.device)?, &to_f32(x)?, 0)?)
    }

    fn scatter(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        let rows = rows.tensor(&self.device)?.unsqueeze(1)?.broadcast_as(x.shape())?.contiguous()?;
        table.scatter_set(&rows, &x.to_dtype(table.dtype())?, 0)
    }

    fn norm(&self, x: &Tensor, residual: Option<&Tensor>, norm: &NormWeights) -> Result<Tensor> {
        if let Some(residual) = residual {
            self.add(x, residual)?;
        }
        let (normalised, _) = standardise(x, norm)?;
        let gain = (&norm.weight + f64::from(norm.offset))?;
        let mut output = normalised.reshape(((), gain.elem_count()))?.broadcast_mul(&gain)?;
        if let Some(bias) = &norm.bias {
            output = output.broadcast_add(bias)?;
        }
        output.reshape(x.shape())?.to_dtype(x.dtype())
    }

    fn norm_backward(
        &self,
        d: &Tensor,
        d_residual: Option<&Tensor>,
        x: &Tensor,
        norm: &NormWeights,
        gradients: NormGradients,
    ) -> Result<()> {
        let (normalised, deviation) = standardise(x, norm)?;
        let d_output = to_f32(d)?.reshape(((), norm.weight.elem_count()))?;
        if let Some(d_weight) = gradients.weight {
            self.add_rows(d_weight, &(&d_output * normalised.reshape(d_output.shape())?)?)?;
        }
        if let Some(d_bias) = gradients.bias {
            self.add_rows(d_bias, &d_output)?;
        }
        let gain = (&norm.weight + f64::from(norm.offset))?;
        let d_normalised = d_output.broadcast_mul(&gain)?.reshape(normalised.shape())?;
        let projection = normalised.broadcast_mul(&(&d_normalised * &normalised)?.mean_keepdim(1)?)?;
        let mut d_x =
            (centre(&d_normalised, norm.kind)? - projection)?.broadcast_div(&deviation)?.reshape(d.shape())?;
        if let Some(d_residual) = d_residual {
            d_x = (d_x + to_f32(d_residual)?)?;
        }
        assign(d, &d_x)
    }

    fn rotation(&self, rope: &Rope, positions: &Indices) -> Result<Rotation> {
        let delayed = || positions.iter().map(|position| position.saturating_sub(rope.delay as u32));
        let column = |value: &dyn Fn(u32) -> f32| Tensor::from_iter(delayed().map(value), &self.device)?.unsqueeze(1);
        let angles = column(&|position| position as f32)?.broadcast_mul(&rope.frequencies)?;
        let factors = column(&|position| rope.factor * rope.temperature.at(position))?;
        let cos = angles.cos()?.broadcast_mul(&factors)?;
        let sin = angles.sin()?.broadcast_mul(&factors)?;
        Ok(Rotation { cos, sin, head_size: rope.head_size })
    }

    fn rotate(&self, x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
        let (tokens, half) = rotation.cos.dims2()?;
        let size = rotation.head_size;
        let heads = to_f32(x)?.reshape((tokens, (), size))?;
        let first = heads.narrow(2, 0, half)?;
        let second = heads.narrow(2, half, half)?;
        let cos = rotation.cos.unsqueeze(1)?;
        let sin = (rotation.sin.unsqueeze(1)? * if inverse { -1.0 } else { 1.0 })?;
        let mut parts = vec![
            (first.broadcast_mul(&cos)? - second.broadcast_mul(&sin)?)?,
            (second.broadcast_mul(&cos)? + first.broadcast_mul(&sin)?)?,
        ];
        if 2 * half < size {
            parts.push(heads.narrow(2, 2 * half, size - 2 * half)?.contiguous()?);
        }
        assign(x, &Tensor::cat(&parts, 2)?)
    }

    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        activation::forward(activation, x, up)
    }

    fn activate_backward(&self, activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
        activation::backward(activation, d, x, up)
    }

    fn attend(&self, input: &Qkv, heads: Heads, segments: &Segments) -> Result<AttentionOutput> {
        attention::forward(input, heads, None, segments)
    }

    fn attend_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &AttentionOutput,
        heads: Heads,
        segments: &Segments,
    ) -> Result<Qkv> {
        attention::backward(d, input, output, heads, None, segments)
    }

    fn attend_paged(&self, input: &Qkv, heads: Heads, pages: &PageTables) -> Result<AttentionOutput> {
        attention::paged(input, heads, pages)
    }

    fn select_blocks(&self, input: &IndexerInput, segments: &Segments) -> Result<BlockSelection> {
        sparse::select(input, segments)
    }

    fn select_blocks_paged(&self, input: &IndexerInput, pages: &PageTables) -> Result<BlockSelection> {
        sparse::select_paged(input, pages)
    }

    fn attend_sparse(
        &self,
        input: &Qkv,
        heads: Heads,
        selection: &BlockSelection,
        segments: &Segments,
    ) -> Result<AttentionOutput> {
        attention::forward(input, heads, Some(selection), segments)
    }

    fn attend_sparse_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &AttentionOutput,
        heads: Heads,
        selection: &BlockSelection,
        segments: &Segments,
    ) -> Result<Qkv> {
        attention::backward(d, input, output, heads, Some(selection), segments)
    }

    fn attend_sparse_paged(
        &self,
        input: &Qkv,
        heads: Heads,
        selection: &BlockSelection,
        pages: &PageTables,
    ) -> Result<AttentionOutput> {
        sparse::attend_paged(input, heads, selection, pages)
    }

    fn sink(&self, attended: AttentionOutput, sinks: &Tensor) -> Result<AttentionOutput> {
        attention::sink(&attended, sinks)
    }

    fn sink_backward(&self, d: &Tensor, attended: &AttentionOutput, sinks: &Tensor, d_sinks: &Tensor) -> Result<()> {
        self.add_rows(d_sinks, &attention::sink_backward(d, attended, sinks)?)
    }

    fn route(&self, logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<Routes> {
        experts::route(logits, routing, given)
    }

    fn route_backward(&self, d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Result<Tensor> {
        experts::route_backward(d, logits, routing, experts)
    }

    fn matmul_groups(&self, c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Result<Tensor> {
        let c = match c {
            Some(c) => c,
            None => self.zeros(&(a.dim(0)?, b.dims()[1]).into(), self.precision)?,
        };
        for group in b.split_rows(a, &c, starts)? {
            self.matmul_add(&group.output, 1.0, &group.input, &b.get(group.index)?)?;
        }
        Ok(c)
    }

    fn matmul_groups_backward(&self, d_b: &Stack, a: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()> {
        require!(!d_b.is_transposed);
        for group in d_b.split_rows(a, d, starts)? {
            self.matmul_add(d_b.get(group.index)?.dense()?, 1.0, &group.input.t()?, &group.output.into())?;
        }
        Ok(())
    }

    fn combine(&self, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
        experts::combine(x, places, weights)
    }

    fn combine_backward(&self, d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
        experts::combine_backward(d, x, places, weights)
    }

    fn convolve(&self, x: &Tensor, filter: &Filter, states: &Tensor, scan: &Scan) -> Result<Tensor> {
        recurrent::convolve(x, filter, states, scan)
    }

    fn convolve_backward(
        &self,
        d: &Tensor,
        x: &Tensor,
        filter: &Filter,
        scan: &Scan,
        d_weight: Gradient,
    ) -> Result<Tensor> {
        recurrent::convolve_backward(d, x, filter, scan, d_weight)
    }

    fn delta_rule(&self, input: &DeltaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
        recurrent::delta_rule(input, states, scan)
    }

    fn delta_rule_backward(
        &self,
        d: &Tensor,
        input: &DeltaInput,
        scan: &Scan,
        gradients: DeltaParameterGradients,
    ) -> Result<DeltaGradients> {
        recurrent::delta_rule_backward(d, input, scan, gradients)
    }

    fn selective_scan(&self, input: &MambaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
        mamba::forward(input, states, scan)
    }

    fn selective_scan_backward(
        &self,
        d: &Tensor,
        input: &MambaInput,
        scan: &Scan,
        gradients: MambaParameterGradients,
    ) -> Result<MambaGradients> {
        mamba::backward(d, input, scan, gradients)
    }

    fn gated_mean(&self, gate: &Tensor, x: &Tensor, streams: usize) -> Result<Tensor> {
        streams::gated_mean(gate, x, streams)
    }

    fn broadcast_streams(&self, x: &Tensor, weights: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        streams::broadcast(x, weights, residual)
    }

    fn dot_streams(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        streams::dot(x, y)
    }

    fn token_stats(&self, logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>> {
        let (log_probs, log_sum_exp) = log_softmax(&(logits / f64::from(temperature))?)?;
        let probs = log_probs.exp()?;
        let columns = [
            log_probs.gather(&Tensor::new(targets, &self.device)?.unsqueeze(1)?, 1)?,
            (&probs * &log_probs)?.sum_keepdim(1)?.neg()?,
            probs.sqr()?.sum_keepdim(1)?,
            log_sum_exp,
        ];
        Ok(Tensor::cat(&columns, 1)?.to_vec2()?.iter().map(|row| TokenStats::from_fields(row)).collect())
    }

    fn token_stats_backward(&self, logits: Tensor, rows: &[TokenGradient], temperature: f32) -> Result<Tensor> {
        let column =
            |field: fn(&TokenGradient) -> f32| Tensor::from_iter(rows.iter().map(field), &self.device)?.unsqueeze(1);
        let log_probs = log_softmax(&(&logits / f64::from(temperature))?)?.0;
        let probs = log_probs.exp()?;
        let targets = Tensor::from_iter(rows.iter().map(|row| row.target), &self.device)?.unsqueeze(1)?;
        let vocabulary = Tensor::arange(0, logits.dim(1)? as u32, &self.device)?.unsqueeze(0)?;
        let one_hot = targets.broadcast_eq(&vocabulary)?.to_dtype(DType::F32)?;
        let from_log_prob = (one_hot - &probs)?.broadcast_mul(&column(|row| row.d_log_prob)?)?;
        let surprise = log_probs.broadcast_add(&column(|row| row.stats.entropy)?)?.neg()?;
        let from_entropy = (probs * surprise)?.broadcast_mul(&column(|row| row.d_entropy)?)?;
        ((from_log_prob + from_entropy)? / f64::from(temperature))?.to_dtype(self.precision)
    }

    fn sample(&self, logits: &Tensor, requests: &[SampleRequest]) -> Result<Vec<SampledToken>> {
        requests.iter().map(|request| self.sample_one(logits, request)).collect()
    }

    fn sum_squares(&self, tensors: &[&Tensor]) -> Result<Vec<f64>> {
        tensors.iter().map(|x| x.to_dtype(DType::F64)?.sqr()?.sum_all()?.to_scalar()).collect()
    }

    fn adamw(&self, weight: &Tensor, gradient: &Tensor, [m, v]: &[Tensor; 2], step: &AdamStep) -> Result<()> {
        let [beta1, beta2] = step.betas;
        let gradient = (gradient * step.gradient_scale)?;
        assign(m, &((m * beta1)? + (&gradient * (1.0 - beta1))?)?)?;
        assign(v, &((v * beta2)? + (gradient.sqr()? * (1.0 - beta2))?)?)?;
        let direction = (m / ((v / step.v_correction)?.sqrt()? + step.epsilon)?)?;
        assign(weight, &((weight * step.decay)? - (direction * step.rate)?)?)
    }
}

fn to_f32(x: &Tensor) -> Result<Tensor> {
    x.to_dtype(DType::F32)
}

pub(crate) fn sigmoid(x: &Tensor) -> Result<Tensor> {
    (x.neg()?.exp()? + 1.0)?.recip()
}

/// Overwrites `target` with `value`, converted to its shape and dtype.
fn assign(target: &Tensor, value: &Tensor) -> Result<()> {
    target.slice_set(&value.reshape(target.shape())?.to_dtype(target.dtype())?.contiguous()?, 0, 0)
}

/// Subtracts each row's mean for LayerNorm, and does nothing for RMSNorm.
fn centre(x: &Tensor, kind: NormKind) -> Result<Tensor> {
    if kind == NormKind::Layer { x.broadcast_sub(&x.mean_keepdim(1)?) } else { Ok(x.clone()) }
}

/// Returns `x` as `[_, norm width]` with a mean square of 1 in each row, and the divisor of each row.
fn standardise(x: &Tensor, norm: &NormWeights) -> Result<(Tensor, Tensor)> {
    let centred = centre(&to_f32(x)?.reshape(((), norm.width(x)?))?, norm.kind)?;
    let spread = (centred.sqr()?.mean_keepdim(1)? + f64::from(norm.epsilon))?.sqrt()?;
    Ok((centred.broadcast_div(&spread)?, spread))
}

/// Returns the log-softmax over the last axis, and the log-sum-exp.
fn log_softmax(x: &Tensor) -> Result<(Tensor, Tensor)> {
    let max = x.max_keepdim(D::Minus1)?;
    let shifted = x.broadcast_sub(&max)?;
    let log_sum = shifted.exp()?.sum_keepdim(D::Minus1)?.log()?;
    Ok((shifted.broadcast_sub(&log_sum)?, (log_sum + max)?))
}

/// Returns each row's divergence, and the float32 gradient of their weighted sum.
pub(crate) fn divergence(
    student: &Tensor,
    teacher: &Tensor,
    weights: &[f32],
    kind: Divergence,
    temperature: f32,
) -> Result<(Vec<f32>, Tensor)> {
    let (log_p, _) = log_softmax(&(student / f64::from(temperature))?)?;
    let (log_q, _) = log_softmax(&(teacher / f64::from(temperature))?)?;
    let p = log_p.exp()?;
    let q = log_q.exp()?;
    let expect = |probs: &Tensor, x: &Tensor| (probs * x)?.sum_keepdim(1);
    // Turns a gradient with respect to the probabilities into one with respect to the tempered logits.
    let through_softmax = |d: &Tensor| &p * d.broadcast_sub(&expect(&p, d)?)?;
    let log_ratio = (&log_p - &log_q)?;
    let (values, gradient) = match kind {
        Divergence::ReverseKl => (expect(&p, &log_ratio)?, through_softmax(&log_ratio)?),
        Divergence::ForwardKl => (expect(&q, &log_ratio)?.neg()?, (&p - &q)?),
        Divergence::JensenShannon => {
            let log_mixture = (log_p.maximum(&log_q)? + ((log_ratio.abs()?.neg()?.exp()? + 1.0)? * 0.5)?.log()?)?;
            let p_term = ((&log_p - &log_mixture)? * 0.5)?;
            let q_term = ((&log_q - &log_mixture)? * 0.5)?;
            ((expect(&p, &p_term)? + expect(&q, &q_term)?)?, through_softmax(&p_term)?)
        }
    };
    let scales = (Tensor::new(weights, p.device())?.unsqueeze(1)? / f64::from(temperature))?;
    Ok((values.squeeze(1)?.to_vec1()?, gradient.broadcast_mul(&scales)?))
}

/// Finds the most likely tokens on the host.
pub fn top_tokens(logits: &Tensor, request: &TopRequest) -> Result<TopTokens> {
    let logits: Vec<f32> = to_host(&logits.get(request.row)?)?.to_vec1()?;
    require!(request.count > 0);
    let mut tokens: TopTokens = (0..).zip(logits.iter().map(|logit| logit / request.temperature)).collect();
    let largest = tokens.iter().map(|token| token.1).fold(f32::NEG_INFINITY, f32::max);
    let log_sum = tokens.iter().map(|token| f64::from(token.1 - largest).exp()).sum::<f64>().ln() as f32;
    let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let count = request.count.min(logits.len());
    tokens.select_nth_unstable_by(count - 1, order);
    tokens[..count].sort_by(order);
    Ok(tokens[..count].iter().map(|&(token, logit)| (token, logit - largest - log_sum)).collect())
}
