//! The divergence between a student's and a teacher's rows of logits, with its gradient.

use std::f32::consts::LN_2;
use std::sync::OnceLock;

use candle_core::{Result, Tensor};

use super::dispatch::here;
use super::memory::{for_rows, read, write};
use super::simd::{exp, max, sum, sum_pairs};
use crate::{Divergence, require};

/// Turns `logits` into their gradient, and gives each row's value.
pub fn divergence(
    logits: &Tensor,
    teacher: &Tensor,
    weights: &[f32],
    kind: Divergence,
    temperature: f32,
) -> Result<Vec<f32>> {
    let (count, vocabulary) = logits.dims2()?;
    require!(teacher.dims() == logits.dims() && weights.len() == count);
    let teacher = read::<f32>(teacher)?;
    let values = vec![OnceLock::new(); count];
    let sharpness = temperature.recip();
    let teacher = &teacher[..];
    write(logits, |logits| {
        for_rows(
            here!(),
            logits,
            vocabulary,
            #[inline(always)]
            |row, logits| {
                let teacher = &teacher[row * vocabulary..][..vocabulary];
                let _ = values[row].set(of_row(logits, teacher, kind, sharpness, weights[row] * sharpness));
            },
        );
        Ok(())
    })?;
    Ok(values.into_iter().filter_map(OnceLock::into_inner).collect())
}

#[inline(always)]
fn of_row(logits: &mut [f32], teacher: &[f32], kind: Divergence, sharpness: f32, scale: f32) -> f32 {
    let log_p = log_softmax(logits, sharpness);
    let log_q = log_softmax(teacher, sharpness);
    match kind {
        Divergence::ForwardKl => {
            let value = sum_pairs(
                logits,
                teacher,
                #[inline(always)]
                |p, q| exp(log_q(q)) * (log_q(q) - log_p(p)),
            );
            logits.iter_mut().zip(teacher).for_each(|(p, &q)| *p = scale * (exp(log_p(*p)) - exp(log_q(q))));
            value
        }
        Divergence::ReverseKl => through_softmax(logits, teacher, scale, log_p, |p, q| log_p(p) - log_q(q)),
        Divergence::JensenShannon => {
            let other = sum_pairs(logits, teacher, |p, q| exp(log_q(q)) * half_gap_to_mixture(log_q(q), log_p(p)));
            other + through_softmax(logits, teacher, scale, log_p, |p, q| half_gap_to_mixture(log_p(p), log_q(q)))
        }
    }
}

/// From a logit of this row to its log-probability.
#[inline(always)]
fn log_softmax(logits: &[f32], sharpness: f32) -> impl Fn(f32) -> f32 + Copy + use<> {
    let largest = max(logits);
    let log_total = sum(
        logits,
        #[inline(always)]
        |logit| exp((logit - largest) * sharpness),
    )
    .ln();
    #[inline(always)]
    move |logit| (logit - largest) * sharpness - log_total
}

/// Gives the student's expectation of `term`, which is also the derivative by each probability, less a constant.
#[inline(always)]
fn through_softmax(
    logits: &mut [f32],
    teacher: &[f32],
    scale: f32,
    log_p: impl Fn(f32) -> f32,
    term: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mean = sum_pairs(
        logits,
        teacher,
        #[inline(always)]
        |p, q| exp(log_p(p)) * term(p, q),
    );
    for (p, &q) in logits.iter_mut().zip(teacher) {
        *p = scale * exp(log_p(*p)) * (term(*p, q) - mean);
    }
    mean
}

/// `log(own / mixture) / 2`
#[inline(always)]
fn half_gap_to_mixture(own: f32, other: f32) -> f32 {
    0.5 * (own - own.max(other) - exp(-(own - other).abs()).ln_1p() + LN_2)
}
