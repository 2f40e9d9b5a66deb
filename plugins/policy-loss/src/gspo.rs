//! Group sequence policy optimisation (Zheng et al. 2025, arXiv:2507.18071), in its token-level form; verl's `gspo`.
//!
//! This is PPO's clipped loss on the sequence-level ratio `s = exp(min(mean of d, 10))`. Each token's gradient treats
//! `s` as if it were that token's own ratio, which gives the true gradient when all of a sequence's tokens have the
//! same advantage.

use rlhf_core::{LossBatch, Needs, Param, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{CLIP_HIGH, CLIP_LOW, CLIP_METRICS, Clip, ClippedLoss, Token, TokenLoss, aggregate, sequence_means};

const MAX_SEQUENCE_LOG_RATIO: f64 = 10.0;

pub struct Gspo {
    clip: Clip,
}

impl Plugin for Gspo {
    const NAME: &str = "gspo";
    const ABOUT: &str = "PPO's clipped objective on the sequence-level ratio";
    const NEEDS: Needs = Needs::ONLY_ADVANTAGED;
    const PARAMS: &[Param] = &[CLIP_LOW, CLIP_HIGH];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { clip: Clip::new(params)? })
    }
}

impl PolicyLoss for Gspo {
    const SURROGATE: bool = true;

    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64> {
        let log_ratios = sequence_means(batch, Token::log_ratio);
        Ok(aggregate(batch, gradient, metrics, CLIP_METRICS, |token| {
            let log_ratio = log_ratios[token.sequence];
            let is_capped = log_ratio > MAX_SEQUENCE_LOG_RATIO;
            let ratio = if is_capped { MAX_SEQUENCE_LOG_RATIO.exp() } else { log_ratio.exp() };
            let ratio_derivative = if is_capped { 0.0 } else { ratio };
            let ClippedLoss { loss, derivative, clipped } =
                self.clip.ppo_loss(token.advantage, ratio, ratio_derivative);
            TokenLoss { loss, derivative, metrics: [-token.log_ratio(), clipped.into(), 0.0] }
        }))
    }
}
