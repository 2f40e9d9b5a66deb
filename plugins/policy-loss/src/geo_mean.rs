//! Geometric-mean policy optimisation (Zhao et al. 2025, arXiv:2507.20673); verl's `geo_mean`.
//!
//! A sequence's loss is `-mean(A) exp(mean(e))`, where `e` is `d` clipped on the side that the advantage favours.
//! Importance weights enter as their geometric mean. The loss is averaged over the mini-batch's sequences, whatever the
//! run's aggregation mode, whereas verl averages over each micro-batch. Unlike in verl, `mean(e)` is capped at 60.

use rlhf_core::{LossBatch, Needs, Param, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{
    CLIP_HIGH, CLIP_LOW, CLIP_METRICS, Clip, Token, TokenLoss, WIDE_LOG_RATIO, aggregate, sequence_mean_weights,
    sequence_means,
};

pub struct GeoMean {
    clip: Clip,
}

impl Plugin for GeoMean {
    const NAME: &str = "geo_mean";
    const ABOUT: &str = "The geometric mean of a sequence's clipped ratios";
    const NEEDS: Needs = Needs::ONLY_ADVANTAGED;
    const PARAMS: &[Param] = &[CLIP_LOW, CLIP_HIGH];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { clip: Clip::new(params)? })
    }
}

impl PolicyLoss for GeoMean {
    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64> {
        let Clip { low, high } = self.clip;
        // This returns the token's clipped log-ratio `e`, and its derivative with respect to `log_prob`.
        let clipped_log_ratio = |token: Token| match (token.advantage, token.log_ratio()) {
            (0.0, _) => (0.0, 0.0),
            (advantage, d) if advantage > 0.0 && d > high => (high, 0.0),
            (advantage, d) if advantage < 0.0 && d < -low => (-low, 0.0),
            (_, d) => (d, 1.0),
        };
        let advantages = sequence_means(batch, |token| token.advantage);
        let exponents = sequence_means(batch, |token| clipped_log_ratio(token).0);
        let log_weights = sequence_means(batch, |token| (f64::from(batch.importance[token.index]) + 1e-10).ln());

        // Every token gets its sequence's loss, and these weights turn the sum over tokens into a mean over sequences.
        let weights = sequence_mean_weights(batch);
        let ones = vec![1.0; gradient.len()];
        let mut batch = batch.clone();
        batch.weights = &weights;
        batch.importance = &ones;
        Ok(aggregate(&batch, gradient, metrics, CLIP_METRICS, |token| {
            let exponent = exponents[token.sequence];
            let log_weight = log_weights[token.sequence];
            let weighted_ratio = (exponent.clamp(f64::MIN, WIDE_LOG_RATIO) + log_weight).exp();
            let loss = -advantages[token.sequence] * weighted_ratio;
            let (_, exponent_derivative) = clipped_log_ratio(token);
            let derivative = if exponent > WIDE_LOG_RATIO { 0.0 } else { loss * exponent_derivative };
            let outside = !(-low..=high).contains(&token.log_ratio());
            let metrics = [
                -token.log_ratio(),
                (outside && token.advantage > 0.0).into(),
                (outside && token.advantage < 0.0).into(),
            ];
            TokenLoss { loss, derivative, metrics }
        }))
    }
}
