//! The parts of the loss that are not plugins: aggregation over tokens, the value loss, and the KL penalty on rewards.

use anyhow::Result;
use rlhf_host::Instance;
use rlhf_settings::Aggregation;

/// Reduces token losses to one number, as verl's `loss_agg_mode` does. The counts are those of the whole mini-batch, so
/// the results of its micro-batches can simply be added.
#[derive(Clone, Copy, Debug)]
pub struct Aggregator {
    pub mode: Aggregation,
    /// The number of unmasked tokens.
    pub tokens: usize,
    pub sequences: usize,
    /// The extra divisor of `seq-mean-token-sum-norm`.
    pub scale_factor: f64,
}

impl Aggregator {
    /// Each token's weight in the loss, for some whole sequences of the mini-batch. A masked token's weight is 0.
    pub fn weights(&self, offsets: &[usize], mask: &[bool]) -> Vec<f32> {
        let sequences = self.sequences as f64;
        let sequence_weights = |span: &[usize]| {
            let mask = &mask[span[0]..span[1]];
            let divisor = match self.mode {
                Aggregation::TokenMean => self.tokens as f64,
                Aggregation::TokenSum => 1.0,
                Aggregation::SeqMeanTokenSum => sequences,
                Aggregation::SeqMeanTokenMean => sequences * count_unmasked(mask) as f64,
                Aggregation::SeqMeanTokenSumNorm => sequences * self.scale_factor,
            };
            mask.iter().map(move |&trained| if trained { divisor.recip() as f32 } else { 0.0 })
        };
        offsets.windows(2).flat_map(sequence_weights).collect()
    }

    /// These tokens' share of a mean over the mini-batch's unmasked tokens.
    pub fn token_mean(&self, values: impl IntoIterator<Item = f32>, mask: &[bool]) -> f64 {
        let trained = values.into_iter().zip(mask).filter(|(_, trained)| **trained);
        trained.map(|(value, _)| f64::from(value)).sum::<f64>() / self.tokens.max(1) as f64
    }
}

/// The number of unmasked tokens.
pub fn count_unmasked(mask: &[bool]) -> usize {
    mask.iter().filter(|&&trained| trained).count()
}

/// `weight × value` for each token. A masked token gives 0 even if its value is NaN.
pub fn weighted(weights: &[f32], values: &[f32]) -> impl Iterator<Item = f64> {
    weights
        .iter()
        .zip(values)
        .map(|(&weight, &value)| if weight == 0.0 { 0.0 } else { f64::from(weight) * f64::from(value) })
}

/// The clipped value loss of each token. Every field is `[tokens]`.
pub struct ValueLoss {
    pub losses: Vec<f32>,
    /// The derivative of each loss with respect to its prediction.
    pub derivatives: Vec<f32>,
    /// 1 where clipping raised the loss.
    pub clipped: Vec<f32>,
}

/// PPO's clipped value loss: half the larger of two squared errors, that of the prediction and that of the prediction
/// clipped to within `range` of its old value.
pub fn value_loss(predictions: &[f32], old_values: &[f32], returns: &[f32], range: f32) -> ValueLoss {
    let mut result = ValueLoss { losses: Vec::new(), derivatives: Vec::new(), clipped: Vec::new() };
    for ((&prediction, &old), &target) in predictions.iter().zip(old_values).zip(returns) {
        let error = prediction - target;
        let clipped_error = prediction.max(old - range).min(old + range) - target;
        let clipped = clipped_error.abs() > error.abs();
        result.losses.push(0.5 * if clipped { clipped_error } else { error }.powi(2));
        result.derivatives.push(if clipped { 0.0 } else { error });
        result.clipped.push(clipped.into());
    }
    result
}

/// Subtracts `coefficient × KL` from the rewards of one sequence's unmasked tokens, and returns their mean KL.
pub fn apply_kl_penalty(
    rewards: &mut [f32],
    mask: &[bool],
    log_probs: &[f32],
    ref_log_probs: &[f32],
    estimator: &mut Instance,
    coefficient: f64,
) -> Result<f64> {
    let mut total = 0.0;
    for (token, kl) in estimator.divergence(log_probs, ref_log_probs)?.values.into_iter().enumerate() {
        if mask[token] {
            rewards[token] -= coefficient as f32 * kl;
            total += f64::from(kl);
        }
    }
    Ok(total / count_unmasked(mask).max(1) as f64)
}
