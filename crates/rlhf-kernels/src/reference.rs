//! Each operation in plain candle operations: slow, short, and the definition of what is right.

use candle_core::{D, DType, Device, Result, Tensor};

use crate::{
    Activation, AdamStep, Attended, Draw, Gradient, Heads, Kernels, Norm, NormKind, Pages, Qkv, Rotation, Sampled,
    Sampling, Segment, TokenGradient, TokenStats,
};

pub struct Reference(pub Device);

impl Reference {
    fn indices(&self, rows: &[u32]) -> Result<Tensor> {
        Tensor::new(rows, &self.0)
    }

    /// Scaled scores `[heads, tokens, tokens]`, -∞ where a query may not see a key.
    fn masked_scores(&self, input: &Qkv, heads: Heads, segments: &[Segment]) -> Result<Tensor> {
        let tokens = input.query.dim(0)?;
        let mut mask = vec![f32::NEG_INFINITY; tokens * tokens];
        for segment in segments {
            for row in segment.rows.clone() {
                let visible = segment.context.iter().cloned().flatten().chain(segment.rows.start..=row);
                visible.for_each(|key| mask[row * tokens + key] = 0.0);
            }
        }
        let scores = by_head(&input.query, heads)?.matmul(&by_head(&input.key, heads)?.t()?)?;
        (scores * f64::from(heads.scale()))?.broadcast_add(&Tensor::from_vec(mask, (tokens, tokens), &self.0)?)
    }
}

impl Kernels for Reference {
    fn device(&self) -> &Device {
        &self.0
    }

    fn matmul(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        a.contiguous()?.matmul(&b.to_dtype(DType::F32)?.contiguous()?)
    }

    fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Tensor) -> Result<()> {
        self.add(c, &(self.matmul(a, b)? * f64::from(scale))?)
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        assign(x, &x.broadcast_add(y)?)
    }

    fn add_rows(&self, sum: &Tensor, x: &Tensor) -> Result<()> {
        self.add(sum, &x.sum(0)?)
    }

    fn gather(&self, table: &Tensor, rows: &[u32]) -> Result<Tensor> {
        table.index_select(&self.indices(rows)?, 0)?.to_dtype(DType::F32)
    }

    fn scatter_add(&self, table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()> {
        assign(table, &table.index_add(&self.indices(rows)?, x, 0)?)
    }

    fn scatter(&self, table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()> {
        rows.iter().enumerate().try_for_each(|(index, &row)| table.slice_set(&x.narrow(0, index, 1)?, 0, row as usize))
    }

    fn norm(&self, x: &Tensor, norm: &Norm) -> Result<Tensor> {
        let scaled = standardise(x, norm)?.0.broadcast_mul(norm.weight)?;
        norm.bias.map_or(Ok(scaled.clone()), |bias| scaled.broadcast_add(bias))?.reshape(x.shape())
    }

    fn norm_backward(&self, d: &Tensor, x: &Tensor, norm: &Norm, d_weight: Gradient, d_bias: Gradient) -> Result<()> {
        let (unit, spread) = standardise(x, norm)?;
        let d_output = d.reshape(unit.shape())?;
        if let Some(d_weight) = d_weight {
            self.add_rows(d_weight, &(&d_output * &unit)?)?;
        }
        if let Some(d_bias) = d_bias {
            self.add_rows(d_bias, &d_output)?;
        }
        let d_unit = d_output.broadcast_mul(norm.weight)?;
        let along_unit = unit.broadcast_mul(&(&d_unit * &unit)?.mean_keepdim(1)?)?;
        assign(d, &(centre(&d_unit, norm.kind)? - along_unit)?.broadcast_div(&spread)?)
    }

    fn rotate(&self, x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
        let (tokens, half) = rotation.cos.dims2()?;
        let heads = x.reshape((tokens, (), 2 * half))?;
        let (first, second) = (heads.narrow(2, 0, half)?, heads.narrow(2, half, half)?);
        let (cos, sin) = (rotation.cos.unsqueeze(1)?, (rotation.sin.unsqueeze(1)? * if inverse { -1.0 } else { 1.0 })?);
        let turned_first = (first.broadcast_mul(&cos)? - second.broadcast_mul(&sin)?)?;
        let turned_second = (second.broadcast_mul(&cos)? + first.broadcast_mul(&sin)?)?;
        assign(x, &Tensor::cat(&[turned_first, turned_second], 2)?)
    }

    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        let activated = match activation {
            Activation::Silu => x.silu()?,
            Activation::GeluTanh => x.gelu()?,
        };
        up.map_or(Ok(activated.clone()), |up| activated * up)
    }

    fn activate_backward(&self, activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
        let (a, b) = activation.coefficients();
        let inner = (x * x.sqr()?.affine(b.into(), a.into())?)?;
        let sigmoid = (inner.neg()?.exp()? + 1.0)?.recip()?;
        let d_inner = x.sqr()?.affine(3.0 * f64::from(b), a.into())?;
        let slope = (&sigmoid * (((x * (1.0 - &sigmoid)?)? * d_inner)? + 1.0)?)?;
        let mut d_x = (d * slope)?;
        if let Some(up) = up {
            d_x = (d_x * up)?;
            assign(up, &(d * self.activate(activation, x, None)?)?)?;
        }
        assign(d, &d_x)
    }

    fn attend(&self, input: &Qkv, heads: Heads, segments: &[Segment]) -> Result<Attended> {
        let (log_weights, log_sum_exp) = log_softmax(&self.masked_scores(input, heads, segments)?)?;
        let output = by_token(&log_weights.exp()?.matmul(&by_head(&input.value, heads)?)?, heads.query)?;
        Ok(Attended { output, log_sum_exp: by_token(&log_sum_exp, heads.query)? })
    }

    fn attend_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        _: &Attended,
        heads: Heads,
        segments: &[Segment],
    ) -> Result<Qkv> {
        let weights = log_softmax(&self.masked_scores(input, heads, segments)?)?.0.exp()?;
        let d = by_head(d, heads)?;
        let d_weights = d.matmul(&by_head(&input.value, heads)?.t()?)?;
        let mean = (&d_weights * &weights)?.sum_keepdim(2)?;
        let d_scores = ((d_weights.broadcast_sub(&mean)? * &weights)? * f64::from(heads.scale()))?;
        Ok(Qkv {
            query: by_token(&d_scores.matmul(&by_head(&input.key, heads)?)?, heads.query)?,
            key: by_token(&d_scores.t()?.matmul(&by_head(&input.query, heads)?)?, heads.key)?,
            value: by_token(&weights.t()?.matmul(&d)?, heads.key)?,
        })
    }

    fn attend_paged(&self, input: &Qkv, heads: Heads, pages: &Pages) -> Result<Tensor> {
        let attend_one = |sequence: usize| {
            let slots: Vec<u32> = pages.slots(sequence).flatten().map(|slot| slot as u32).collect();
            let cached = |cache: &Tensor| by_head(&self.gather(cache, &slots)?, heads);
            let scores = by_head(&input.query.narrow(0, sequence, 1)?, heads)?.matmul(&cached(&input.key)?.t()?)?;
            let weights = log_softmax(&(scores * f64::from(heads.scale()))?)?.0.exp()?;
            by_token(&weights.matmul(&cached(&input.value)?)?, heads.query)
        };
        Tensor::cat(&(0..pages.sequences.len()).map(attend_one).collect::<Result<Vec<_>>>()?, 0)
    }

    fn token_stats(&self, logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>> {
        let (log_probs, log_sum_exp) = log_softmax(&(logits / f64::from(temperature))?)?;
        let probs = log_probs.exp()?;
        let columns = [
            log_probs.gather(&self.indices(targets)?.unsqueeze(1)?, 1)?,
            (&probs * &log_probs)?.sum_keepdim(1)?.neg()?,
            probs.sqr()?.sum_keepdim(1)?,
            log_sum_exp,
        ];
        let stats = |row: Vec<f32>| TokenStats {
            log_prob: row[0],
            entropy: row[1],
            sum_pi_squared: row[2],
            log_sum_exp: row[3],
        };
        Ok(Tensor::cat(&columns, 1)?.to_vec2()?.into_iter().map(stats).collect())
    }

    fn token_stats_backward(&self, logits: &Tensor, rows: &[TokenGradient], temperature: f32) -> Result<()> {
        let column =
            |field: fn(&TokenGradient) -> f32| Tensor::from_iter(rows.iter().map(field), &self.0)?.unsqueeze(1);
        let log_probs = log_softmax(&(logits / f64::from(temperature))?)?.0;
        let probs = log_probs.exp()?;
        let targets = Tensor::from_iter(rows.iter().map(|row| row.target), &self.0)?.unsqueeze(1)?;
        let vocabulary = Tensor::arange(0, logits.dim(1)? as u32, &self.0)?.unsqueeze(0)?;
        let one_hot = targets.broadcast_eq(&vocabulary)?.to_dtype(DType::F32)?;
        let from_log_prob = (one_hot - &probs)?.broadcast_mul(&column(|row| row.d_log_prob)?)?;
        let surprise = log_probs.broadcast_add(&column(|row| row.stats.entropy)?)?.neg()?;
        let from_entropy = (probs * surprise)?.broadcast_mul(&column(|row| row.d_entropy)?)?;
        assign(logits, &((from_log_prob + from_entropy)? / f64::from(temperature))?)
    }

    fn sample(&self, logits: &Tensor, draws: &[Draw], sampling: Sampling) -> Result<Vec<Sampled>> {
        let temperature = sampling.stats_temperature();
        let draw_one = |draw: &Draw| {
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
            Ok(Sampled { token: token as u32, stats, drawn_log_prob: (probs[token] / mass(&kept)).ln() as f32 })
        };
        draws.iter().map(draw_one).collect()
    }

    fn sum_squares(&self, x: &Tensor) -> Result<f64> {
        x.to_dtype(DType::F64)?.sqr()?.sum_all()?.to_scalar()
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

fn assign(target: &Tensor, value: &Tensor) -> Result<()> {
    target.slice_set(&value.reshape(target.shape())?.contiguous()?, 0, 0)
}

fn centre(x: &Tensor, kind: NormKind) -> Result<Tensor> {
    if kind == NormKind::Layer { x.broadcast_sub(&x.mean_keepdim(1)?) } else { Ok(x.clone()) }
}

/// `x` as `[runs, width]` with a mean square of 1, and what each run was divided by.
fn standardise(x: &Tensor, norm: &Norm) -> Result<(Tensor, Tensor)> {
    let centred = centre(&x.reshape(((), norm.weight.elem_count()))?, norm.kind)?;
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

/// `[tokens, n × size]` as `[query heads, tokens, size]`, repeating each of the `n` heads as needed.
fn by_head(x: &Tensor, heads: Heads) -> Result<Tensor> {
    let (tokens, present) = (x.dim(0)?, x.dim(1)? / heads.size);
    let repeated = x.reshape((tokens, present, 1, heads.size))?.repeat((1, 1, heads.query / present, 1))?;
    repeated.reshape((tokens, heads.query, heads.size))?.transpose(0, 1)?.contiguous()
}

/// `[query heads, tokens, size]` as `[tokens, n × size]`, adding up the heads that share one of the `n`.
fn by_token(x: &Tensor, n: usize) -> Result<Tensor> {
    let (_, tokens, size) = x.dims3()?;
    x.reshape((n, (), tokens, size))?.sum(1)?.transpose(0, 1)?.contiguous()?.reshape((tokens, n * size))
}
