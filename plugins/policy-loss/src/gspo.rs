//! Group sequence policy optimisation (Zheng et al. 2025, arXiv:2507.18071), in its token form; verl's `gspo`.
//!
//! PPO's clipped loss on the sequence's ratio `s = exp(min(mean of d, 10))`. Each token's slope is that of `s` taken as
//! its own ratio, which is the true gradient when a sequence has one advantage.

use rlhf_core::{LossBatch, Needs, Param, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{CLIP_HIGH, CLIP_LOW, CLIP_METRICS, Clip, Term, Token, sequence_means, sum};

pub struct Gspo {
    clip: Clip,
}

impl Plugin for Gspo {
    const NAME: &str = "gspo";
    const ABOUT: &str = "PPO's clip on the whole sequence's ratio";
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
        Ok(sum(batch, gradient, metrics, CLIP_METRICS, |token| {
            let log_ratio = log_ratios[token.sequence];
            let (ratio, ratio_slope) =
                if log_ratio > 10.0 { (10_f64.exp(), 0.0) } else { (log_ratio.exp(), log_ratio.exp()) };
            let (loss, slope, clipped) = self.clip.pessimistic(token.advantage, ratio, ratio_slope);
            Term { loss, slope, metrics: [-token.log_ratio(), clipped.into(), 0.0] }
        }))
    }
}
