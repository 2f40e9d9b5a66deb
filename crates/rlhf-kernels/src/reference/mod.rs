//! Each operation in plain candle operations: slow, short, and the definition of what is right.
//!
//! Each widens its inputs, computes in float32, and rounds its results.

pub mod attention;
pub mod experts;
mod recurrent;

use candle_core::{D, DType, Device, Result, Tensor};

use crate::types::Curve;
use crate::{
    Activation, AdamStep, Attended, DeltaInput, Divergence, Draw, Gradient, Heads, Indices, Kernels, NormKind,
    NormWeights, Pages, Qkv, Rope, Rotation, Routes, Routing, SampledToken, Scan, Segments, Stack, TokenGradient,
    TokenStats, TopRequest, TopTokens, require, to_host,
};

pub struct Reference {
    pub device: Device,
    pub precision: DType,
}

impl Reference {
    pub fn beside(kernels: &dyn Kernels) -> Self {
        Self { device: kernels.device().clone(), precision: kernels.precision() }
    }
}

impl Kernels for Reference {
    fn device(&self) -> &Device {
        &self.device
    }

    fn precision(&self) -> DType {
        self.precision
    }

    fn matmul(&self, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
        let rounded = |x: &Tensor| wide(&x.to_dtype(self.precision)?)?.contiguous();
        rounded(a)?.matmul(&rounded(b)?)?.to_dtype(dtype)
    }

    fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Tensor) -> Result<()> {
        self.add(c, &(self.matmul(a, b, DType::F32)? * f64::from(scale))?)
    }

    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        assign(to, from)
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        assign(x, &wide(x)?.broadcast_add(&wide(y)?)?)
    }

    fn add_rows(&self, sum: &Tensor, x: &Tensor) -> Result<()> {
        self.add(sum, &wide(x)?.sum(0)?)
    }

    fn gather(&self, table: &Tensor, rows: &Indices) -> Result<Tensor> {
        table.index_select(rows.tensor(&self.device)?, 0)?.to_dtype(self.precision)
    }

    fn scatter_add(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        assign(table, &wide(table)?.index_add(rows.tensor(&self.device)?, &wide(x)?, 0)?)
    }

    fn scatter(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        let rows = rows.tensor(&self.device)?.unsqueeze(1)?.broadcast_as(x.shape())?.contiguous()?;
        table.scatter_set(&rows, &x.to_dtype(table.dtype())?, 0)
    }

    fn norm(&self, x: &Tensor, residual: Option<&Tensor>, norm: &NormWeights) -> Result<Tensor> {
        residual.map_or(Ok(()), |residual| self.add(x, residual))?;
        let scaled = standardise(x, norm)?.0.broadcast_mul(&(&norm.weight + f64::from(norm.offset))?)?;
        norm.bias
            .as_ref()
            .map_or(Ok(scaled.clone()), |bias| scaled.broadcast_add(bias))?
            .reshape(x.shape())?
            .to_dtype(x.dtype())
    }

    fn norm_backward(
        &self,
        d: &Tensor,
        d_residual: Option<&Tensor>,
        x: &Tensor,
        norm: &NormWeights,
        [d_weight, d_bias]: [Gradient; 2],
    ) -> Result<()> {
        let (unit, spread) = standardise(x, norm)?;
        let d_output = wide(d)?.reshape(unit.shape())?;
        if let Some(d_weight) = d_weight {
            self.add_rows(d_weight, &(&d_output * &unit)?)?;
        }
        if let Some(d_bias) = d_bias {
            self.add_rows(d_bias, &d_output)?;
        }
        let d_unit = d_output.broadcast_mul(&(&norm.weight + f64::from(norm.offset))?)?;
        let along_unit = unit.broadcast_mul(&(&d_unit * &unit)?.mean_keepdim(1)?)?;
        let d_x = (centre(&d_unit, norm.kind)? - along_unit)?.broadcast_div(&spread)?.reshape(d.shape())?;
        assign(d, &d_residual.map_or(Ok(d_x.clone()), |d_residual| d_x + wide(d_residual)?)?)
    }

    fn rotation(&self, rope: &Rope, positions: &Indices) -> Result<Rotation> {
        let angles = wide(positions.tensor(&self.device)?)?.unsqueeze(1)?.broadcast_mul(&rope.frequencies)?;
        let factor = f64::from(rope.factor);
        Ok(Rotation { cos: (angles.cos()? * factor)?, sin: (angles.sin()? * factor)?, head_size: rope.head_size })
    }

    fn rotate(&self, x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
        let (tokens, half) = rotation.cos.dims2()?;
        let size = rotation.head_size;
        let heads = wide(x)?.reshape((tokens, (), size))?;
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
        let input = wide(x)?;
        let mut up = up.map(wide).transpose()?;
        let activated = match activation {
            Activation::Silu => input.silu()?,
            Activation::GeluTanh => input.gelu()?,
            Activation::Sigmoid => sigmoid(&input)?,
            Activation::Linear(factor) => (input * f64::from(factor))?,
            Activation::Clamped(limit) => {
                up = up.map(|up| up.clamp(-limit, limit)? + 1.0).transpose()?;
                ((input.minimum(limit)? * 1.702)?.silu()? / 1.702)?
            }
        };
        up.map_or(Ok(activated.clone()), |up| activated * up)?.to_dtype(x.dtype())
    }

    fn activate_backward(&self, activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
        let Curve { a, b, c, d: intercept, limit, shift } = activation.curve();
        let passes = wide(&wide(x)?.le(limit)?)?;
        let x = &wide(x)?.minimum(limit)?;
        let sigmoid = sigmoid(&(x * x.sqr()?.affine(b.into(), a.into())?)?)?;
        let line = x.affine(c.into(), intercept.into())?;
        let d_inner = x.sqr()?.affine(3.0 * f64::from(b), a.into())?;
        let slope = (&sigmoid * (((&line * (1.0 - &sigmoid)?)? * d_inner)? + f64::from(c))?)?;
        let mut d_x = ((wide(d)? * slope)? * passes)?;
        if let Some(up) = up {
            d_x = (d_x * (wide(up)?.clamp(-limit, limit)? + f64::from(shift))?)?;
            assign(up, &((wide(d)? * (line * sigmoid)?)? * wide(&wide(up)?.abs()?.le(limit)?)?)?)?;
        }
        assign(d, &d_x)
    }

    fn attend(&self, input: &Qkv, heads: Heads, segments: &Segments) -> Result<Attended> {
        attention::forward(input, heads, segments)
    }

    fn attend_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &Attended,
        heads: Heads,
        segments: &Segments,
    ) -> Result<Qkv> {
        attention::backward(d, input, output, heads, segments)
    }

    fn attend_paged(&self, input: &Qkv, heads: Heads, pages: &Pages) -> Result<Attended> {
        attention::paged(input, heads, pages)
    }

    fn sink(&self, attended: Attended, sinks: &Tensor) -> Result<Attended> {
        attention::sink(&attended, sinks)
    }

    fn sink_backward(&self, d: &Tensor, attended: &Attended, sinks: &Tensor, d_sinks: &Tensor) -> Result<()> {
        self.add_rows(d_sinks, &attention::sink_backward(d, attended, sinks)?)
    }

    fn route(&self, logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<Routes> {
        experts::route(logits, routing, given)
    }

    fn route_backward(&self, d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Result<Tensor> {
        experts::route_backward(d, logits, routing, experts)
    }

    fn matmul_groups(&self, c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Result<Tensor> {
        let c = c.map_or_else(|| self.zeros(&(a.dim(0)?, b.dims()[1]).into(), self.precision), Ok)?;
        for (group, [a, c]) in b.parts(a, &c, starts)? {
            self.matmul_add(&c, 1.0, &a, &b.get(group)?)?;
        }
        Ok(c)
    }

    fn matmul_groups_backward(&self, d_b: &Stack, a: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()> {
        experts::matmul_groups_backward(self, d_b, a, d, starts)
    }

    fn combine(&self, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
        experts::combine(x, places, weights)
    }

    fn combine_backward(&self, d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
        experts::combine_backward(d, x, places, weights)
    }

    fn convolve(&self, x: &Tensor, weight: &Tensor, states: &Tensor, scan: &Scan) -> Result<Tensor> {
        recurrent::convolve(x, weight, states, scan)
    }

    fn convolve_backward(
        &self,
        d: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        scan: &Scan,
        d_weight: Gradient,
    ) -> Result<Tensor> {
        recurrent::convolve_backward(d, x, weight, scan, d_weight)
    }

    fn delta_rule(&self, input: &DeltaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
        recurrent::delta_rule(input, states, scan)
    }

    fn delta_rule_backward(
        &self,
        d: &Tensor,
        input: &DeltaInput,
        scan: &Scan,
        gradients: [Gradient; 2],
    ) -> Result<[Tensor; 3]> {
        recurrent::delta_rule_backward(d, input, scan, gradients)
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

    fn sample(&self, logits: &Tensor, draws: &[Draw]) -> Result<Vec<SampledToken>> {
        let draw_one = |draw @ Draw { sampling, .. }: &Draw| {
            let temperature = sampling.stats_temperature();
            let row = logits.narrow(0, draw.row, 1)?;
            let scaled = (row.squeeze(0)?.to_dtype(DType::F64)? / f64::from(temperature))?;
            let probs: Vec<f64> = log_softmax(&scaled)?.0.exp()?.to_vec1()?;
            let mass = |tokens: &[usize]| tokens.iter().map(|&token| probs[token]).sum::<f64>();

            let mut kept: Vec<usize> = (0..probs.len()).collect();
            kept.sort_by(|&a, &b| probs[b].total_cmp(&probs[a]));
            kept.truncate(if sampling.temperature > 0.0 { sampling.top_k.unwrap_or(usize::MAX) } else { 1 });
            let first_to_reach = |tokens: &[usize], share: f64| {
                let mut missing = share * mass(tokens);
                let reached = tokens.iter().position(|&token| {
                    missing -= probs[token];
                    missing < 0.0
                });
                reached.unwrap_or(tokens.len() - 1)
            };
            kept.truncate(first_to_reach(&kept, sampling.top_p.into()) + 1);
            kept.sort_unstable();
            let token = kept[first_to_reach(&kept, draw.uniform)];

            let stats = self.token_stats(&row, &[token as u32], temperature)?[0];
            Ok(SampledToken { token: token as u32, stats, drawn_log_prob: (probs[token] / mass(&kept)).ln() as f32 })
        };
        draws.iter().map(draw_one).collect()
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

fn wide(x: &Tensor) -> Result<Tensor> {
    x.to_dtype(DType::F32)
}

pub(crate) fn sigmoid(x: &Tensor) -> Result<Tensor> {
    (x.neg()?.exp()? + 1.0)?.recip()
}

fn assign(target: &Tensor, value: &Tensor) -> Result<()> {
    target.slice_set(&value.reshape(target.shape())?.to_dtype(target.dtype())?.contiguous()?, 0, 0)
}

fn centre(x: &Tensor, kind: NormKind) -> Result<Tensor> {
    if kind == NormKind::Layer { x.broadcast_sub(&x.mean_keepdim(1)?) } else { Ok(x.clone()) }
}

/// `x` as `[runs, width]` with a mean square of 1, and what each run was divided by.
fn standardise(x: &Tensor, norm: &NormWeights) -> Result<(Tensor, Tensor)> {
    let centred = centre(&wide(x)?.reshape(((), norm.weight.elem_count()))?, norm.kind)?;
    let spread = (centred.sqr()?.mean_keepdim(1)? + f64::from(norm.epsilon))?.sqrt()?;
    Ok((centred.broadcast_div(&spread)?, spread))
}

/// Over the last axis; also gives the log of the denominator.
fn log_softmax(x: &Tensor) -> Result<(Tensor, Tensor)> {
    let max = x.max_keepdim(D::Minus1)?;
    let shifted = x.broadcast_sub(&max)?;
    let log_sum = shifted.exp()?.sum_keepdim(D::Minus1)?.log()?;
    Ok((shifted.broadcast_sub(&log_sum)?, (log_sum + max)?))
}

/// The values, and their weighted gradient in float32.
pub(crate) fn divergence(
    logits: [&Tensor; 2],
    weights: &[f32],
    kind: Divergence,
    temperature: f32,
) -> Result<(Vec<f32>, Tensor)> {
    let [log_p, log_q] =
        logits.map(|logits| Ok::<_, candle_core::Error>(log_softmax(&(logits / f64::from(temperature))?)?.0));
    let log_p = log_p?;
    let log_q = log_q?;
    let p = log_p.exp()?;
    let q = log_q.exp()?;
    let expect = |probs: &Tensor, x: &Tensor| (probs * x)?.sum_keepdim(1);
    // From a derivative by the probabilities to one by the tempered logits.
    let through_softmax = |d: &Tensor| &p * d.broadcast_sub(&expect(&p, d)?)?;
    let gap = (&log_p - &log_q)?;
    let (values, gradient) = match kind {
        Divergence::ReverseKl => (expect(&p, &gap)?, through_softmax(&gap)?),
        Divergence::ForwardKl => (expect(&q, &gap)?.neg()?, (&p - &q)?),
        Divergence::JensenShannon => {
            let log_mixture = (log_p.maximum(&log_q)? + ((gap.abs()?.neg()?.exp()? + 1.0)? * 0.5)?.log()?)?;
            let [own, other] = [&log_p, &log_q].map(|log_probs| (log_probs - &log_mixture)? * 0.5);
            let own = own?;
            ((expect(&p, &own)? + expect(&q, &other?)?)?, through_softmax(&own)?)
        }
    };
    let scales = (Tensor::new(weights, p.device())?.unsqueeze(1)? / f64::from(temperature))?;
    Ok((values.squeeze(1)?.to_vec1()?, gradient.broadcast_mul(&scales)?))
}

/// On the host.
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
