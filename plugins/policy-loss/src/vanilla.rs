//! PPO's clipped objective (Schulman et al. 2017, arXiv:1707.06347) with the dual clip (Ye et al. 2019,
//! arXiv:1912.09729); verl's `vanilla`.
//!
//! A token's loss is `max(-A r, -A clip(r))`, and at most `-A clip_ratio_c` when `A < 0`.

use rlhf_core::{LossBatch, Needs, Param, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{CLIP_HIGH, CLIP_LOW, CLIP_METRICS, Clip, ClippedLoss, TokenLoss, aggregate};

pub struct Vanilla {
    clip: Clip,
    dual_clip: f64,
}

impl Plugin for Vanilla {
    const NAME: &str = "vanilla";
    const ABOUT: &str = "PPO's clipped objective, with the dual clip";
    const NEEDS: Needs = Needs::ONLY_ADVANTAGED;
    const PARAMS: &[Param] = &[
        CLIP_LOW,
        CLIP_HIGH,
        Param::new("clip_ratio_c", "3.0", "the dual clip: the upper bound on the ratio when the advantage is negative"),
    ];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { clip: Clip::new(params)?, dual_clip: params.number("clip_ratio_c", "above 1", |value| value > 1.0)? })
    }
}

impl PolicyLoss for Vanilla {
    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64> {
        Ok(aggregate(batch, gradient, metrics, CLIP_METRICS, |token| {
            let ClippedLoss { mut loss, mut derivative, clipped } =
                self.clip.ppo_loss(token.advantage, token.ratio(), token.ratio_derivative());
            let cap = -token.advantage * self.dual_clip;
            let capped = token.advantage < 0.0 && loss > cap;
            if capped {
                loss = cap;
                derivative = 0.0;
            }
            TokenLoss { loss, derivative, metrics: [-token.clamped_log_ratio(), clipped.into(), capped.into()] }
        }))
    }
}
