//! Arithmetic that the estimators share. Variances divide by n - 1, as verl's do.

use rlhf_core::{AdvantageBatch, Result};

pub fn mean(values: &[f64]) -> f64 {
    // Summing differences makes the mean of equal values exact, so that they get no advantage from rounding.
    let first = values[0];
    first + values.iter().map(|value| value - first).sum::<f64>() / values.len() as f64
}

pub fn variance(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (values.len() - 1) as f64
}

/// Writes `raw` to `out` with mean 0 and variance 1 over the unmasked tokens of the whole batch.
pub fn whiten(raw: &[f64], mask: &[bool], out: &mut [f32]) -> Result<()> {
    let trained: Vec<f64> = raw.iter().zip(mask).filter(|(_, trained)| **trained).map(|(value, _)| *value).collect();
    if trained.len() < 2 {
        return Err("the batch has too few tokens to whiten (it needs 2); raise the batch size".into());
    }
    let (mean, spread) = (mean(&trained), (variance(&trained) + 1e-8).sqrt());
    out.iter_mut().zip(raw).for_each(|(out, value)| *out = ((value - mean) / spread) as f32);
    Ok(())
}

/// Gives every token its sequence's value.
pub fn spread(batch: &AdvantageBatch, per_sequence: &[f64], out: &mut [f32]) {
    batch.sequences().zip(per_sequence).for_each(|(tokens, &value)| out[tokens].fill(value as f32));
}
