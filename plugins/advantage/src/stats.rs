//! Statistics that the estimators share. Variances divide by n - 1, as verl's do.

use std::ops::Range;

use rlhf_core::{AdvantageBatch, Result};

pub fn mean(values: &[f64]) -> f64 {
    mean_of(values.iter().copied(), values.len())
}

fn mean_of(values: impl LazyValues, count: usize) -> f64 {
    // Summing differences from the first value makes the mean of equal values exact, so that rounding error cannot give
    // them an advantage.
    let first = values.clone().next().unwrap_or(0.0);
    first + values.map(|value| value - first).sum::<f64>() / count as f64
}

pub fn std(values: &[f64]) -> f64 {
    std_of(values.iter().copied(), values.len(), mean(values))
}

fn std_of(values: impl LazyValues, count: usize, mean: f64) -> f64 {
    let squared_deviations = values.map(|value| (value - mean).powi(2)).sum::<f64>();
    (squared_deviations / (count - 1) as f64).sqrt()
}

/// Returns the group's mean. As in verl, a group of one has a baseline of 0, and so keeps its raw reward.
pub fn baseline(group: &[f64]) -> f64 {
    if group.len() == 1 { 0.0 } else { mean(group) }
}

/// Applies `transform` to each group's part of `scores`, `[sequences]`, and returns the result. `transform` gets the
/// group's scores to edit in place, and the indices of its sequences.
pub fn by_group(
    batch: &AdvantageBatch,
    mut scores: Vec<f64>,
    mut transform: impl FnMut(&mut [f64], &[usize]),
) -> Vec<f64> {
    for members in batch.groups() {
        let mut group: Vec<f64> = members.iter().map(|&member| scores[member]).collect();
        transform(&mut group, &members);
        for (&member, score) in members.iter().zip(group) {
            scores[member] = score;
        }
    }
    scores
}

pub fn subtract(values: &mut [f64], amount: f64) {
    for value in values {
        *value -= amount;
    }
}

/// Values that are computed as they are read. A batch has many tokens, so this avoids storing `[tokens]` arrays.
pub trait LazyValues: Iterator<Item = f64> + Clone {}
impl<T: Iterator<Item = f64> + Clone> LazyValues for T {}

/// Concatenates per-sequence results into `[tokens]`. `compute` gets a sequence's index and its token range, and
/// returns one value for each of those tokens.
pub fn each_sequence(
    batch: &AdvantageBatch,
    compute: impl Fn(usize, Range<usize>) -> Vec<f64> + Clone,
) -> impl LazyValues {
    batch.offsets.windows(2).enumerate().flat_map(move |(sequence, bounds)| compute(sequence, bounds[0]..bounds[1]))
}

/// Broadcasts `[sequences]` to `[tokens]`, so that every token gets its sequence's value.
pub fn per_token(batch: &AdvantageBatch, per_sequence: &[f64]) -> impl LazyValues {
    each_sequence(batch, |sequence, tokens| vec![per_sequence[sequence]; tokens.len()])
}

/// Returns `[tokens]`: the discounted sum of the rewards from each token to the end of its sequence. Masked tokens are
/// skipped.
pub fn rewards_to_go(batch: &AdvantageBatch, gamma: f64) -> impl LazyValues {
    each_sequence(batch, move |_, tokens| {
        let mut returns = vec![0.0; tokens.len()];
        let mut running = 0.0;
        for token in tokens.clone().rev().filter(|&token| batch.mask[token]) {
            running = f64::from(batch.rewards[token]) + gamma * running;
            returns[token - tokens.start] = running;
        }
        returns
    })
}

/// Normalises `raw`, `[tokens]`, to mean 0 and variance 1 over the unmasked tokens.
pub fn whiten(raw: impl LazyValues, mask: &[bool]) -> Result<impl LazyValues> {
    let trained = || raw.clone().zip(mask).filter(|(_, trained)| **trained).map(|(value, _)| value);
    let count = mask.iter().filter(|&&trained| trained).count();
    if count < 2 {
        return Err("the batch has too few tokens to whiten (it needs 2); raise the batch size".into());
    }
    let mean = mean_of(trained(), count);
    let std_dev = (std_of(trained(), count, mean).powi(2) + 1e-8).sqrt();
    Ok(raw.map(move |value| (value - mean) / std_dev))
}

/// Writes `values` to each of the outputs, as float32.
pub fn write<const N: usize>(values: impl LazyValues, outputs: [&mut [f32]; N]) {
    for output in outputs {
        for (slot, value) in output.iter_mut().zip(values.clone()) {
            *slot = value as f32;
        }
    }
}
