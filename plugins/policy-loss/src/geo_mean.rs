//! Geometric-mean policy optimisation (Zhao et al. 2025, arXiv:2507.20673); verl's `geo_mean`.
//!
//! A sequence's loss is `-mean(A) exp(mean(e))`, where `e` is `d`, clipped on the side that the advantage favours.
//! Importance weights enter as their geometric mean. The loss is the mean over the mini-batch's sequences, whatever the
//! run's mode; verl takes it over each micro-batch. Unlike in verl, `mean(e)` is at most 60.

use rlhf_core::{LossBatch, Needs, Param, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{
    CLIP_HIGH, CLIP_LOW, CLIP_METRICS, Clip, Term, Token, WIDE_LOG_RATIO, sequence_mean_weights, sequence_means, sum,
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
        let clipped = |token: Token| match (token.advantage, token.log_ratio()) {
            (0.0, _) => (0.0, 0.0),
            (advantage, d) if advantage > 0.0 && d > high => (high, 0.0),
            (advantage, d) if advantage < 0.0 && d < -low => (-low, 0.0),
            (_, d) => (d, 1.0),
        };
        let advantages = sequence_means(batch, |token| token.advantage);
        let exponents = sequence_means(batch, |token| clipped(token).0);
        let log_weights = sequence_means(batch, |token| (f64::from(batch.importance[token.index]) + 1e-10).ln());

        // Each token carries its sequence's loss, and the weights take the mean.
        let weights = sequence_mean_weights(batch);
        let ones = vec![1.0; gradient.len()];
        let mut batch = batch.clone();
        (batch.weights, batch.importance) = (&weights, &ones);
        Ok(sum(&batch, gradient, metrics, CLIP_METRICS, |token| {
            let exponent = exponents[token.sequence];
            let loss = -advantages[token.sequence]
                * (exponent.clamp(f64::MIN, WIDE_LOG_RATIO) + log_weights[token.sequence]).exp();
            let outside = !(-low..=high).contains(&token.log_ratio());
            let metrics = [
                -token.log_ratio(),
                (outside && token.advantage > 0.0).into(),
                (outside && token.advantage < 0.0).into(),
            ];
            Term { loss, slope: if exponent > WIDE_LOG_RATIO { 0.0 } else { loss * clipped(token).1 }, metrics }
        }))
    }
}
