//! Attention's sinks.

use candle_core::{Device, Result, Tensor};

use super::dispatch::here;
use super::element::{Element, Precision, with_precision};
use super::memory::{for_rows, from_rows, read, write};
use super::simd::sum_pairs;
use crate::Attended;

pub fn forward(attended: Attended, sinks: &Tensor) -> Result<Attended> {
    let ([tokens, heads, size], without) = (attended.sizes(sinks)?, attended.log_sum_exp.contiguous()?);
    let (sinks, without) = (read::<f32>(sinks)?, read::<f32>(&without)?);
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
    let ([tokens, heads, size], sums) = (attended.sizes(sinks)?, attended.log_sum_exp.contiguous()?);
    let (sinks, sums) = (read::<f32>(sinks)?, read::<f32>(&sums)?);
    with_precision!(d.dtype(), |T| {
        let (d, output) = (read::<T>(d)?, read::<T>(&attended.output)?);
        let (sinks, sums, d, output) = (&sinks[..], &sums[..], &d[..], &output[..]);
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
