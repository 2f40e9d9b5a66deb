//! Attention sinks, as in gpt-oss: a learned logit for each head that joins the softmax's denominator, and has no value
//! vector.

use candle_core::{Device, Result, Tensor};

use super::dispatch::here;
use super::element::{Element, Precision, with_precision};
use super::memory::{for_rows, from_rows, read, write};
use super::simd::sum_pairs;
use crate::AttentionOutput;

/// Adds the sinks to attention that was computed without them. It rescales the output in place, and returns it with the
/// new log-sum-exp.
pub fn forward(attended: AttentionOutput, sinks: &Tensor) -> Result<AttentionOutput> {
    let [tokens, heads, size] = attended.sizes(sinks)?;
    let old_log_sum_exp = attended.log_sum_exp.contiguous()?;
    let sinks = read::<f32>(sinks)?;
    let old_log_sum_exp = read::<f32>(&old_log_sum_exp)?;
    let old_log_sum_exp = &old_log_sum_exp[..];
    let log_add_exp = |(&sum, &sink): (&f32, &f32)| sum.max(sink) + (-(sum - sink).abs()).exp().ln_1p();
    let log_sum_exp: Vec<f32> = old_log_sum_exp.iter().zip(sinks.iter().cycle()).map(log_add_exp).collect();
    with_precision!(attended.output.dtype(), |T| write::<T>(&attended.output, |output| {
        for_rows(
            here!(),
            output,
            size,
            #[inline(always)]
            |index, head| {
                let rescale = (old_log_sum_exp[index] - log_sum_exp[index]).exp();
                for value in head {
                    *value = Precision::round(value.widen() * rescale);
                }
            },
        );
        Ok(())
    }))?;
    Ok(AttentionOutput { log_sum_exp: Tensor::from_vec(log_sum_exp, (tokens, heads), &Device::Cpu)?, ..attended })
}

/// Returns each token's contribution to the sinks' gradient, as `[tokens, query heads]`.
pub fn backward(d: &Tensor, attended: &AttentionOutput, sinks: &Tensor) -> Result<Tensor> {
    let [tokens, heads, size] = attended.sizes(sinks)?;
    let log_sum_exp = attended.log_sum_exp.contiguous()?;
    let sinks = read::<f32>(sinks)?;
    let log_sum_exp = read::<f32>(&log_sum_exp)?;
    with_precision!(d.dtype(), |T| {
        let d = read::<T>(d)?;
        let output = read::<T>(&attended.output)?;
        let sinks = &sinks[..];
        let log_sum_exp = &log_sum_exp[..];
        let d = &d[..];
        let output = &output[..];
        from_rows::<f32>(
            here!(),
            (tokens, heads),
            1,
            #[inline(always)]
            |index, term| {
                let delta = sum_pairs(&d[index * size..][..size], &output[index * size..][..size], |d, y| d * y);
                term[0] = -delta * (sinks[index % heads] - log_sum_exp[index]).exp();
            },
        )
    })
}
