//! Clipped importance-sampling policy optimisation (MiniMax 2025, arXiv:2506.13585); verl's `cispo`.
//!
//! A token's loss is `-clip(r) A log_prob`, with no gradient through the ratio, so clipped tokens keep a gradient.

use rlhf_core::{LossBatch, Needs, Param, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{CLIP_HIGH, CLIP_LOW, CLIP_METRICS, Clip, TokenLoss, aggregate};

pub struct Cispo {
    clip: Clip,
}

impl Plugin for Cispo {
    const NAME: &str = "cispo";
    const ABOUT: &str = "The policy gradient, weighted by the clipped ratio";
    const NEEDS: Needs = Needs::ONLY_ADVANTAGED;
    const PARAMS: &[Param] = &[CLIP_LOW, CLIP_HIGH];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { clip: Clip::new(params)? })
    }
}

impl PolicyLoss for Cispo {
    const SURROGATE: bool = true;

    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64> {
        Ok(aggregate(batch, gradient, metrics, CLIP_METRICS, |token| {
            let weight = self.clip.ratio(token.ratio());
            let derivative = -weight * token.advantage;
            TokenLoss {
                loss: derivative * token.log_prob,
                derivative,
                metrics: [-token.clamped_log_ratio(), (weight != token.ratio()).into(), 0.0],
            }
        }))
    }
}
