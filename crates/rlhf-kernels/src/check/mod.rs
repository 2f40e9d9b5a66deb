//! The self-check. It compares each fast kernel with the reference on the device that it runs on, and lets a run fall
//! back to the reference for those that disagree.
//!
//! Each operation has one *case*, which runs in several *rounds* with different seeded inputs.

mod cases;
mod decoding;
mod experts;
mod fallback;
mod inputs;
mod mamba;
mod quantized;
mod recurrent;
mod sparse;
mod streams;
mod timing;

use std::fmt;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};

use cases::{CASES, Case};
pub use fallback::FallbackKernels;
use inputs::CheckInputs;
pub use timing::{Timing, TimingSink, seconds_for, time};

use crate::{Heads, Kernels, Reference};

/// The number of rounds that reaches every path of every kernel. Rounds differ in their sizes and options.
pub const MIN_ROUNDS: usize = 4;

/// The results of one round of a case.
type Results = Result<Vec<Tensor>>;

/// The sizes at which a model calls the kernels.
#[derive(Clone, Copy)]
pub struct ModelShape {
    pub hidden: usize,
    pub intermediate: usize,
    pub vocabulary: usize,
    pub heads: Heads,
}

/// Returns the name of every operation that is checked. [`CheckResult`] and [`FallbackKernels`] use these names.
pub fn operations() -> impl Iterator<Item = &'static str> {
    CASES.iter().map(|case| case.operation)
}

/// The result of comparing one operation with the reference.
#[derive(Clone)]
pub struct CheckResult {
    /// The name of a method of [`Kernels`], the [name of a decode operation](crate::Op::name), or `recording`.
    pub operation: &'static str,
    /// The largest difference as a fraction of the tolerance, or the error that the kernel returned.
    pub difference: Result<f32, String>,
}

impl CheckResult {
    pub fn agrees(&self) -> bool {
        self.difference.as_ref().is_ok_and(|&difference| difference <= 1.0)
    }
}

impl fmt::Display for CheckResult {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.difference {
            Ok(difference) if self.agrees() => {
                write!(f, "agrees, within {:.0}% of the tolerance", (100.0 * difference).ceil())
            }
            Ok(difference) if difference.is_finite() => write!(f, "differs by {difference:.1} times the tolerance"),
            Ok(_) => write!(f, "gives values that are not finite"),
            Err(error) => write!(f, "fails: {error}"),
        }
    }
}

/// Returns the cases for which `kernels` have their own implementation.
#[cfg(test)]
pub(crate) fn cases_for(kernels: &dyn Kernels) -> impl Iterator<Item = &'static Case> {
    CASES.iter().filter(|case| !kernels.uses_reference(case.operation))
}

/// The sizes at which a kernel is checked.
#[derive(Clone, Copy)]
pub enum Sizes {
    /// Small sizes, which cover the kernels for every head size.
    Small,
    /// Small sizes with only this head size, and with a sliding window or a soft cap only if these heads have one.
    SmallLike(Heads),
    /// A model's real sizes.
    Model(ModelShape),
}

/// Compares one of the [`operations`] with the reference. It returns an error only if the device can no longer run the
/// reference either, as after an illegal memory access.
pub fn compare(kernels: &dyn Kernels, operation: &str, rounds: usize, sizes: Sizes) -> Result<CheckResult> {
    let case = CASES.iter().find(|case| case.operation == operation).context("there is no such operation")?;
    let reference = Reference::matching(kernels);
    let mut worst = 0.0_f32;
    for round in 0..rounds {
        let want = case.results(&reference, round, sizes)?;
        match case.results(kernels, round, sizes).and_then(|got| difference(&got, &want, kernels.precision())) {
            Ok(difference) => worst = worst.max(difference),
            Err(error) if case.results(&reference, round, sizes).is_err() => return Err(error),
            Err(error) => return Ok(CheckResult { operation: case.operation, difference: Err(format!("{error:#}")) }),
        }
    }
    Ok(CheckResult { operation: case.operation, difference: Ok(worst) })
}

/// One result tensor, copied to the host.
#[derive(Debug, PartialEq)]
pub(crate) struct Values {
    values: Vec<f32>,
    shape: Vec<usize>,
    dtype: DType,
}

impl Case {
    pub fn results(&self, kernels: &dyn Kernels, round: usize, sizes: Sizes) -> Result<Vec<Values>> {
        let read = |result: Tensor| {
            let values = result.flatten_all()?.to_dtype(DType::F32)?.to_vec1()?;
            Ok(Values { values, shape: result.dims().into(), dtype: result.dtype() })
        };
        (self.run)(kernels, &mut CheckInputs::new(kernels, round, sizes))?.into_iter().map(read).collect()
    }
}

/// Returns the largest difference as a fraction of the tolerance. The tolerance is relative to a result's largest
/// value, or to 1 if that is smaller.
pub(crate) fn difference(got: &[Values], want: &[Values], precision: DType) -> Result<f32> {
    let mut worst = 0.0_f32;
    for (got, want) in got.iter().zip(want) {
        ensure!(got.shape == want.shape && got.dtype == want.dtype, "a result has the wrong shape or type");
        let errors: Vec<f32> = got.values.iter().zip(&want.values).map(|(got, want)| got - want).collect();
        let max_error = max_magnitude(&errors) / max_magnitude(&want.values).clamp(1.0, f32::MAX);
        let fraction = if want.dtype == DType::BF16 {
            // The tolerance is two units in the last place. That could hide an error in the smaller values, so the RMS
            // error is limited too.
            let rms_error = root_mean_square(&errors) / root_mean_square(&want.values).max(0.1);
            (max_error * 64.0).max(rms_error * 128.0)
        } else if precision == DType::BF16 {
            // Tensor cores truncate as they accumulate.
            max_error / 2e-4
        } else {
            max_error / 2e-5
        };
        worst = worst.max(fraction);
    }
    Ok(worst)
}

/// A NaN counts as infinite.
fn max_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, x| if x.is_nan() { f32::INFINITY } else { x.abs().max(largest) })
}

fn root_mean_square(values: &[f32]) -> f32 {
    (values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32).sqrt()
}
