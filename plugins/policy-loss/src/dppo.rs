//! Divergence PPO (Qi et al. 2026, arXiv:2602.04879); verl's `dppo_tv` and `dppo_kl`.
//!
//! A token's loss is `-A min(r, clip_ratio_c) log_prob`, with no gradient through the ratio. It is dropped once the
//! token's probability has moved too far in the direction of its advantage, measured as the change itself (`tv`) or
//! as the KL between the two-outcome distributions (`kl`).

use rlhf_core::{LossBatch, Needs, Param, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{CLIP_HIGH, CLIP_LOW, CLIP_METRICS, Clip, Term, sum};

pub struct Dppo<const KL: bool> {
    clip: Clip,
    cap: f64,
}

impl<const KL: bool> Plugin for Dppo<KL> {
    const NAME: &str = if KL { "dppo_kl" } else { "dppo_tv" };
    const ABOUT: &str = if KL {
        "A trust region on each token's two-outcome KL"
    } else {
        "A trust region on the change in each token's probability"
    };
    const NEEDS: Needs = Needs::ONLY_ADVANTAGED;
    const PARAMS: &[Param] = &[CLIP_LOW, CLIP_HIGH, Param::new("clip_ratio_c", "3.0", "the largest ratio that counts")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { clip: Clip::new(params)?, cap: params.number("clip_ratio_c", "above 0", |value| value > 0.0)? })
    }
}

impl<const KL: bool> PolicyLoss for Dppo<KL> {
    const SURROGATE: bool = true;

    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64> {
        Ok(sum(batch, gradient, metrics, CLIP_METRICS, |token| {
            let new = token.log_prob.exp();
            let old = token.old_log_prob.exp();
            let kl = || (1.0 - old) * ((1.0 - old + 1e-8) / (1.0 - new + 1e-8)).ln() - old * token.log_ratio();
            let distance = if KL { kl() } else { (new - old).abs() };
            let dropped = if token.advantage > 0.0 {
                new > old && distance > self.clip.high
            } else {
                new < old && distance > self.clip.low
            };
            let slope = if dropped { 0.0 } else { -token.advantage * token.ratio().min(self.cap) };
            let capped = !dropped && token.ratio() > self.cap;
            Term {
                loss: slope * token.log_prob,
                slope,
                metrics: [-token.clamped_log_ratio(), dropped.into(), capped.into()],
            }
        }))
    }
}
