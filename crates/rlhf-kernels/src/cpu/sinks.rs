//! Attention's sinks.

use candle_core::{Device, Result, Tensor};

use super::dispatch::here;
use super::element::{Element, Precision, with_precision};
use super::memory::{for_rows, from_rows, read, write};
use super::simd::sum_pairs;
use crate::Attended;

pub fn forward(attended: Attended, sinks: &Tensor) -> Result<Attended> {
    let [tokens, heads, size] = attended.sizes(sinks)?;
    let without = attended.log_sum_exp.contiguous()?;
    let sinks = read::<f32>(sinks)?;
    let without = read::<f32>(&without)?;
    let with_sink = |(&sum, &sink): (&f32, &f32)| sum.max(sink) + (-(sum - sink).abs()).exp().ln_1p();
    let (sums, without): (Vec<f32>, _) =
        (without.iter().zip(sinks.iter().cycle()).map(with_sink).collect(), &without[..]);
    with_precision!(attended.output.dtype(), |T| write::<T>(&attended.output, |output| {
        for_rows(
            here!(),
            output,
            size,
            #[inline(always)]
            |at, head| {
                let kept = (without[at] - sums[at]).exp();
                head.iter_mut().for_each(|value| *value = Precision::round(value.widen() * kept));
            },
        );
        Ok(())
    }))?;
    Ok(Attended { log_sum_exp: Tensor::from_vec(sums, (tokens, heads), &Device::Cpu)?, ..attended })
}

/// Each token's term of the gradient, `[tokens, query heads]`.
pub fn backward(d: &Tensor, attended: &Attended, sinks: &Tensor) -> Result<Tensor> {
    let [tokens, heads, size] = attended.sizes(sinks)?;
    let sums = attended.log_sum_exp.contiguous()?;
    let sinks = read::<f32>(sinks)?;
    let sums = read::<f32>(&sums)?;
    with_precision!(d.dtype(), |T| {
        let d = read::<T>(d)?;
        let output = read::<T>(&attended.output)?;
        let sinks = &sinks[..];
        let sums = &sums[..];
        let d = &d[..];
        let output = &output[..];
        from_rows::<f32>(
            here!(),
            (tokens, heads),
            1,
            #[inline(always)]
            |at, term| {
                let along_output = sum_pairs(&d[at * size..][..size], &output[at * size..][..size], |d, y| d * y);
                term[0] = -along_output * (sinks[at % heads] - sums[at]).exp();
            },
        )
    })
}
