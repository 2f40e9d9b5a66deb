//! Clip-Cov (Cui et al. 2025, arXiv:2505.22617); verl's `clip_cov`.
//!
//! PPO's clipped loss, dropped on a random few of the unclipped tokens whose covariance of `A` and `log_prob` lies
//! between two bounds. They are drawn from the whole mini-batch, by the run's seed; verl draws within each micro-batch.

use std::collections::HashSet;

use rlhf_core::{LossBatch, Needs, Param, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{CLIP_HIGH, CLIP_LOW, Clip, Term, covariances, sum};

pub struct ClipCov {
    clip: Clip,
    share: f64,
    bounds: (f64, f64),
    dropped: HashSet<(u64, usize)>,
}

impl Plugin for ClipCov {
    const NAME: &str = "clip_cov";
    const ABOUT: &str = "PPO's clip, with a random few tokens of high covariance left out";
    const NEEDS: Needs = Needs::MINI_BATCH;
    const PARAMS: &[Param] = &[
        CLIP_LOW,
        CLIP_HIGH,
        Param::new("clip_cov_ratio", "0.0002", "the most tokens to drop, as a share; at least one may be"),
        Param::new("clip_cov_lb", "1.0", "the lower bound on their covariance"),
        Param::new("clip_cov_ub", "5.0", "the upper bound"),
    ];

    fn new(params: &Params) -> Result<Self> {
        let lower = params.number("clip_cov_lb", "finite", |_| true)?;
        Ok(Self {
            clip: Clip::new(params)?,
            share: params.number("clip_cov_ratio", "above 0 and at most 1", |value| value > 0.0 && value <= 1.0)?,
            bounds: (lower, params.number("clip_cov_ub", "above `clip_cov_lb`", |value| value > lower)?),
            dropped: HashSet::new(),
        })
    }
}

impl PolicyLoss for ClipCov {
    fn prepare(&mut self, mini_batch: &LossBatch) -> Result<()> {
        let mut tokens = covariances(mini_batch);
        let count = ((self.share * tokens.len() as f64) as usize).max(1);
        tokens.retain(|&(token, covariance)| {
            let (_, _, clipped) = self.clip.pessimistic(token.advantage, token.wide_ratio().0, 0.0);
            !clipped && self.bounds.0 < covariance && covariance < self.bounds.1
        });
        tokens.sort_by_key(|(token, _)| lot(token.id));
        self.dropped = tokens.iter().take(count).map(|(token, _)| token.id).collect();
        Ok(())
    }

    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64> {
        Ok(sum(batch, gradient, metrics, ["actor/ppo_kl", "actor/pg_clipfrac"], |token| {
            let (ratio, ratio_slope) = token.wide_ratio();
            let dropped = self.dropped.contains(&token.id);
            let (loss, slope, _) =
                self.clip.pessimistic(if dropped { 0.0 } else { token.advantage }, ratio, ratio_slope);
            Term { loss, slope, metrics: [-token.log_ratio(), dropped.into()] }
        }))
    }
}

/// A token's random number: SplitMix64, seeded by its sequence's key, at its position.
fn lot((key, position): (u64, usize)) -> u64 {
    let mix = |state: u64, shift: u32, factor: u64| (state ^ (state >> shift)).wrapping_mul(factor);
    let state = key.wrapping_add((position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    mix(mix(mix(state, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb), 31, 1)
}
