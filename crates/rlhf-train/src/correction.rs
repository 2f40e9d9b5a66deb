//! Truncated importance weights, for responses that some other distribution than the old policy drew.

use crate::settings::Importance;

/// verl's bound on a log-ratio, which keeps its exponential finite.
const MAX_LOG_RATIO: f64 = 20.0;

/// One sequence's weights, 0 where masked: old over sampling probability, of each token or of all, at most `threshold`.
pub fn importance_weights(level: Importance, threshold: f64, [old, rollout]: [&[f32]; 2], mask: &[bool]) -> Vec<f32> {
    let log_ratio = |token: usize| f64::from(old[token]) - f64::from(rollout[token]);
    let whole: f64 = (0..mask.len()).filter(|&token| mask[token]).map(log_ratio).sum();
    let truncate = |log_ratio: f64| log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp().clamp(0.0, threshold) as f32;
    let weight = |token: usize| match level {
        _ if !mask[token] => 0.0,
        Importance::Token => truncate(log_ratio(token)),
        Importance::Sequence => truncate(whole),
        Importance::Auto | Importance::Off => 1.0,
    };
    (0..mask.len()).map(weight).collect()
}
