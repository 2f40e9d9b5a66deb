//! Arithmetic that the estimators share. Variances divide by n - 1, as verl's do.

use rlhf_core::{AdvantageBatch, Result};

pub fn mean(values: &[f64]) -> f64 {
    // Summing differences makes the mean of equal values exact, so that they get no advantage from rounding.
    let first = values[0];
    first + values.iter().map(|value| value - first).sum::<f64>() / values.len() as f64
}

pub fn std(values: &[f64]) -> f64 {
    let mean = mean(values);
    (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (values.len() - 1) as f64).sqrt()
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

/// `[tokens]`: every token gets its sequence's value.
pub fn per_token(batch: &AdvantageBatch, per_sequence: &[f64]) -> Vec<f64> {
    batch.sequences().zip(per_sequence).flat_map(|(tokens, &value)| tokens.map(move |_| value)).collect()
}

/// `[tokens]`: the discounted sum of the rewards from each token on. Masked tokens are stepped over.
pub fn rewards_to_go(batch: &AdvantageBatch, gamma: f64) -> Vec<f64> {
    let mut returns = vec![0.0; batch.rewards.len()];
    for tokens in batch.sequences() {
        let mut running = 0.0;
        for token in tokens.rev().filter(|&token| batch.mask[token]) {
            running = f64::from(batch.rewards[token]) + gamma * running;
            returns[token] = running;
        }
    }
    returns
}

pub fn whiten(raw: &[f64], mask: &[bool]) -> Result<Vec<f64>> {
    let trained: Vec<f64> = raw.iter().zip(mask).filter(|(_, trained)| **trained).map(|(value, _)| *value).collect();
    if trained.len() < 2 {
        return Err("the batch has too few tokens to whiten (it needs 2); raise the batch size".into());
    }
    let (mean, spread) = (mean(&trained), (std(&trained).powi(2) + 1e-8).sqrt());
    Ok(raw.iter().map(|value| (value - mean) / spread).collect())
}

/// Copies `values` to each of the outputs.
pub fn write<const N: usize>(values: &[f64], outputs: [&mut [f32]; N]) {
    for output in outputs {
        output.iter_mut().zip(values).for_each(|(out, &value)| *out = value as f32);
    }
}
