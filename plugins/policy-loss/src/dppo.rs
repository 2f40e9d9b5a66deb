//! Divergence PPO (Qi et al. 2026, arXiv:2602.04879); verl's `dppo_tv` and `dppo_kl`.
//!
//! A token's loss is `-A min(r, clip_ratio_c) log_prob`, with no gradient through the ratio. A token is dropped once
//! its probability has moved too far in the direction of its advantage. `dppo_tv` measures that distance as the
//! absolute change in probability. `dppo_kl` measures it as the binary KL, over the two outcomes "this token" and "any
//! other token".

use rlhf_core::{LossBatch, Needs, Param, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{CLIP_HIGH, CLIP_LOW, CLIP_METRICS, Clip, TokenLoss, aggregate};

pub struct Dppo<const KL: bool> {
    clip: Clip,
    cap: f64,
}

impl<const KL: bool> Plugin for Dppo<KL> {
    const NAME: &str = if KL { "dppo_kl" } else { "dppo_tv" };
    const ABOUT: &str = if KL {
        "A trust region on each token's binary KL"
    } else {
        "A trust region on the change in each token's probability"
    };
    const NEEDS: Needs = Needs::ONLY_ADVANTAGED;
    const PARAMS: &[Param] =
        &[CLIP_LOW, CLIP_HIGH, Param::new("clip_ratio_c", "3.0", "the upper bound on the probability ratio")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { clip: Clip::new(params)?, cap: params.number("clip_ratio_c", "above 0", |value| value > 0.0)? })
    }
}

impl<const KL: bool> PolicyLoss for Dppo<KL> {
    const SURROGATE: bool = true;

    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64> {
        Ok(aggregate(batch, gradient, metrics, CLIP_METRICS, |token| {
            let new = token.log_prob.exp();
            let old = token.old_log_prob.exp();
            let distance = if KL {
                let others_log_ratio = ((1.0 - old + 1e-8) / (1.0 - new + 1e-8)).ln();
                (1.0 - old) * others_log_ratio - old * token.log_ratio()
            } else {
                (new - old).abs()
            };
            let dropped = if token.advantage > 0.0 {
                new > old && distance > self.clip.high
            } else {
                new < old && distance > self.clip.low
            };
            let derivative = if dropped { 0.0 } else { -token.advantage * token.ratio().min(self.cap) };
            let capped = !dropped && token.ratio() > self.cap;
            TokenLoss {
                loss: derivative * token.log_prob,
                derivative,
                metrics: [-token.clamped_log_ratio(), dropped.into(), capped.into()],
            }
        }))
    }
}
