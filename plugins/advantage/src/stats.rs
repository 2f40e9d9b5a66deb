//! Arithmetic that the estimators share. Variances divide by n - 1, as verl's do.

use std::ops::Range;

use rlhf_core::{AdvantageBatch, Result};

pub fn mean(values: &[f64]) -> f64 {
    mean_of(values.iter().copied(), values.len())
}

fn mean_of(values: impl Tokens, count: usize) -> f64 {
    // Summing differences makes the mean of equal values exact, so that they get no advantage from rounding.
    let first = values.clone().next().unwrap_or(0.0);
    first + values.map(|value| value - first).sum::<f64>() / count as f64
}

pub fn std(values: &[f64]) -> f64 {
    std_of(values.iter().copied(), values.len(), mean(values))
}

fn std_of(values: impl Tokens, count: usize, mean: f64) -> f64 {
    (values.map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1) as f64).sqrt()
}

/// The group's mean. As in verl, a group of one has no baseline, and so keeps its raw reward.
pub fn baseline(group: &[f64]) -> f64 {
    if group.len() == 1 { 0.0 } else { mean(group) }
}

/// Replaces the scores of each group by what `change` makes of them. It is also told the group's sequences.
pub fn by_group(
    batch: &AdvantageBatch,
    mut scores: Vec<f64>,
    mut change: impl FnMut(&mut [f64], &[usize]),
) -> Vec<f64> {
    for members in batch.groups() {
        let mut group: Vec<f64> = members.iter().map(|&member| scores[member]).collect();
        change(&mut group, &members);
        members.iter().zip(group).for_each(|(&member, score)| scores[member] = score);
    }
    scores
}

pub fn subtract(values: &mut [f64], amount: f64) {
    values.iter_mut().for_each(|value| *value -= amount);
}

/// `[tokens]`, computed as they are read, since a batch has many.
pub trait Tokens: Iterator<Item = f64> + Clone {}
impl<T: Iterator<Item = f64> + Clone> Tokens for T {}

/// From the values of each sequence, which is given with its place and its tokens.
pub fn each_sequence(batch: &AdvantageBatch, of: impl Fn(usize, Range<usize>) -> Vec<f64> + Clone) -> impl Tokens {
    batch.offsets.windows(2).enumerate().flat_map(move |(at, span)| of(at, span[0]..span[1]))
}

/// Every token gets its sequence's value.
pub fn per_token(batch: &AdvantageBatch, per_sequence: &[f64]) -> impl Tokens {
    each_sequence(batch, |at, tokens| vec![per_sequence[at]; tokens.len()])
}

/// The discounted sum of the rewards from each token on. Masked tokens are stepped over.
pub fn rewards_to_go(batch: &AdvantageBatch, gamma: f64) -> impl Tokens {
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

pub fn whiten(raw: impl Tokens, mask: &[bool]) -> Result<impl Tokens> {
    let trained = || raw.clone().zip(mask).filter(|(_, trained)| **trained).map(|(value, _)| value);
    let count = mask.iter().filter(|&&trained| trained).count();
    if count < 2 {
        return Err("the batch has too few tokens to whiten (it needs 2); raise the batch size".into());
    }
    let mean = mean_of(trained(), count);
    let spread = (std_of(trained(), count, mean).powi(2) + 1e-8).sqrt();
    Ok(raw.map(move |value| (value - mean) / spread))
}

/// Copies `values` to each of the outputs.
pub fn write<const N: usize>(values: impl Tokens, outputs: [&mut [f32]; N]) {
    for output in outputs {
        output.iter_mut().zip(values.clone()).for_each(|(out, value)| *out = value as f32);
    }
}
