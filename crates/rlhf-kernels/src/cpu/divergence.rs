//! The divergence between a student's distribution `p` and a teacher's `q`, with its gradient, for distillation.

use std::f32::consts::LN_2;
use std::sync::OnceLock;

use candle_core::{Result, Tensor};

use super::dispatch::here;
use super::memory::{for_rows, read, write};
use super::simd::{exp, max, sum, sum_pairs};
use crate::{Divergence, require};

/// Returns the divergence of each row, and replaces the student's `logits` (`[rows, vocabulary]`) with the gradient of
/// `Σ weights[row] × divergence[row]`.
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
    let inverse_temperature = temperature.recip();
    let teacher = &teacher[..];
    write(logits, |logits| {
        for_rows(
            here!(),
            logits,
            vocabulary,
            #[inline(always)]
            |row, logits| {
                let teacher = &teacher[row * vocabulary..][..vocabulary];
                let _ = values[row].set(row_divergence(
                    logits,
                    teacher,
                    kind,
                    inverse_temperature,
                    weights[row] * inverse_temperature,
                ));
            },
        );
        Ok(())
    })?;
    Ok(values.into_iter().filter_map(OnceLock::into_inner).collect())
}

/// Returns one row's divergence, and replaces `logits` with `scale` times the gradient of the tempered logits.
#[inline(always)]
fn row_divergence(logits: &mut [f32], teacher: &[f32], kind: Divergence, inverse_temperature: f32, scale: f32) -> f32 {
    let log_p = log_softmax(logits, inverse_temperature);
    let log_q = log_softmax(teacher, inverse_temperature);
    match kind {
        Divergence::ForwardKl => {
            let value = sum_pairs(
                logits,
                teacher,
                #[inline(always)]
                |p, q| exp(log_q(q)) * (log_q(q) - log_p(p)),
            );
            for (p, &q) in logits.iter_mut().zip(teacher) {
                *p = scale * (exp(log_p(*p)) - exp(log_q(q)));
            }
            value
        }
        Divergence::ReverseKl => student_expectation(logits, teacher, scale, log_p, |p, q| log_p(p) - log_q(q)),
        Divergence::JensenShannon => {
            let teacher_half =
                sum_pairs(logits, teacher, |p, q| exp(log_q(q)) * half_log_ratio_to_mixture(log_q(q), log_p(p)));
            teacher_half
                + student_expectation(logits, teacher, scale, log_p, |p, q| {
                    half_log_ratio_to_mixture(log_p(p), log_q(q))
                })
        }
    }
}

/// Returns a function that maps a logit of this row to its log-probability.
#[inline(always)]
fn log_softmax(logits: &[f32], inverse_temperature: f32) -> impl Fn(f32) -> f32 + Copy + use<> {
    let largest = max(logits);
    let log_total = sum(
        logits,
        #[inline(always)]
        |logit| exp((logit - largest) * inverse_temperature),
    )
    .ln();
    #[inline(always)]
    move |logit| (logit - largest) * inverse_temperature - log_total
}

/// Returns the expectation of `term` under the student, and replaces `logits` with the gradient. This works because
/// `term` is also the divergence's derivative with respect to each probability, up to a constant.
#[inline(always)]
fn student_expectation(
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

/// Computes `log(p / m) / 2`, where `m = (p + q) / 2`, from `own = log p` and `other = log q`.
#[inline(always)]
fn half_log_ratio_to_mixture(own: f32, other: f32) -> f32 {
    0.5 * (own - own.max(other) - exp(-(own - other).abs()).ln_1p() + LN_2)
}
