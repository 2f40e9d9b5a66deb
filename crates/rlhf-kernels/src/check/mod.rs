//! Compares each fast kernel with its reference on the device that it runs on, and replaces those that disagree.

mod cases;
mod decoding;
mod experts;
mod guarded;
mod inputs;
mod recurrent;
mod timing;

use std::fmt;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};

use cases::{CASES, Case};
pub use guarded::Guarded;
use inputs::Inputs;
pub use timing::{Timing, Timings, seconds_for, time};

use crate::{Heads, Kernels, Reference};

/// Rounds differ in their sizes and options. This many reach every path of every kernel.
pub const FEWEST_ROUNDS: usize = 4;

/// Of one round of a case.
type Results = Result<Vec<Tensor>>;

/// The sizes that a model asks of the kernels.
#[derive(Clone, Copy)]
pub struct ModelShape {
    pub hidden: usize,
    pub intermediate: usize,
    pub vocabulary: usize,
    pub heads: Heads,
}

/// The names that verdicts have, and that [`Guarded`] takes.
pub fn operations() -> impl Iterator<Item = &'static str> {
    CASES.iter().map(|case| case.operation)
}

#[derive(Clone)]
pub struct Verdict {
    /// The method of [`Kernels`], the [name of an operation](crate::Op::name) of decoding, or `recording`.
    pub operation: &'static str,
    /// The largest difference as a share of what is allowed, or why there is no result.
    pub difference: Result<f32, String>,
}

impl Verdict {
    pub fn agrees(&self) -> bool {
        self.difference.as_ref().is_ok_and(|&difference| difference <= 1.0)
    }
}

impl fmt::Display for Verdict {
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

/// Those for which the `kernels` have something faster than the reference.
#[cfg(test)]
pub(crate) fn cases_for(kernels: &dyn Kernels) -> impl Iterator<Item = &'static Case> {
    CASES.iter().filter(|case| !kernels.uses_reference(case.operation))
}

/// The sizes at which a kernel is checked.
#[derive(Clone, Copy)]
pub enum Sizes {
    /// Small ones, which reach the kernels for every size of head.
    Small,
    /// Small ones, with only this size of head, and with a window only if these heads have one.
    SmallLike(Heads),
    Model(ModelShape),
}

/// Compares one of the [`operations`] with its reference. It fails only if the device can no longer run the reference
/// either, as after a kernel has used an illegal address.
pub fn compare(kernels: &dyn Kernels, operation: &str, rounds: usize, sizes: Sizes) -> Result<Verdict> {
    let case = CASES.iter().find(|case| case.operation == operation).context("there is no such operation")?;
    let reference = Reference::beside(kernels);
    let mut worst = 0.0_f32;
    for round in 0..rounds {
        let want = case.results(&reference, round, sizes)?;
        match case.results(kernels, round, sizes).and_then(|got| difference(&got, &want, kernels.precision())) {
            Ok(difference) => worst = worst.max(difference),
            Err(error) if case.results(&reference, round, sizes).is_err() => return Err(error),
            Err(error) => return Ok(Verdict { operation: case.operation, difference: Err(format!("{error:#}")) }),
        }
    }
    Ok(Verdict { operation: case.operation, difference: Ok(worst) })
}

/// A result, on the host.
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
        (self.run)(kernels, &mut Inputs::new(kernels, round, sizes))?.into_iter().map(read).collect()
    }
}

/// The largest difference as a share of the tolerance, which is relative to a result's largest value, or to 1.
pub(crate) fn difference(got: &[Values], want: &[Values], precision: DType) -> Result<f32> {
    let largest = |values: &[f32]| {
        values.iter().fold(0.0, |largest, x| if x.is_nan() { f32::INFINITY } else { x.abs().max(largest) })
    };
    let typical = |values: &[f32]| (values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32).sqrt();
    let mut worst = 0.0_f32;
    for (got, want) in got.iter().zip(want) {
        ensure!((&got.shape, got.dtype) == (&want.shape, want.dtype), "a result has the wrong shape or type");
        let errors: Vec<f32> = got.values.iter().zip(&want.values).map(|(got, want)| got - want).collect();
        let error = largest(&errors) / largest(&want.values).clamp(1.0, f32::MAX);
        worst = worst.max(match (want.dtype, precision) {
            // Two units in the last place. That could hide a fault in the smaller values, so their mean counts too.
            (DType::BF16, _) => (error * 64.0).max(typical(&errors) / typical(&want.values).max(0.1) * 128.0),
            // Tensor cores truncate as they add.
            (_, DType::BF16) => error / 2e-4,
            _ => error / 2e-5,
        });
    }
    Ok(worst)
}
