//! Clip-Cov (Cui et al. 2025, arXiv:2505.22617); verl's `clip_cov`.
//!
//! This is PPO's clipped loss, except that a few tokens are dropped. They are sampled from the unclipped tokens whose
//! covariance of `A` and `log_prob` lies between two bounds. The sample is taken from the whole mini-batch and depends
//! on the run's seed, whereas verl samples within each micro-batch.

use std::collections::HashSet;

use rlhf_core::{LossBatch, Needs, Param, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{CLIP_HIGH, CLIP_LOW, Clip, ClippedLoss, TokenId, TokenLoss, aggregate, covariances};

pub struct ClipCov {
    clip: Clip,
    drop_fraction: f64,
    min_covariance: f64,
    max_covariance: f64,
    dropped: HashSet<TokenId>,
}

impl Plugin for ClipCov {
    const NAME: &str = "clip_cov";
    const ABOUT: &str = "PPO's clipped objective, with a few random tokens of high covariance dropped";
    const NEEDS: Needs = Needs::MINI_BATCH;
    const PARAMS: &[Param] = &[
        CLIP_LOW,
        CLIP_HIGH,
        Param::new("clip_cov_ratio", "0.0002", "the maximum fraction of tokens to drop; one is always allowed"),
        Param::new("clip_cov_lb", "1.0", "the lower bound on a dropped token's covariance"),
        Param::new("clip_cov_ub", "5.0", "the upper bound on a dropped token's covariance"),
    ];

    fn new(params: &Params) -> Result<Self> {
        let lower = params.number("clip_cov_lb", "finite", |_| true)?;
        Ok(Self {
            clip: Clip::new(params)?,
            drop_fraction: params
                .number("clip_cov_ratio", "above 0 and at most 1", |value| value > 0.0 && value <= 1.0)?,
            min_covariance: lower,
            max_covariance: params.number("clip_cov_ub", "above `clip_cov_lb`", |value| value > lower)?,
            dropped: HashSet::new(),
        })
    }
}

impl PolicyLoss for ClipCov {
    fn prepare(&mut self, mini_batch: &LossBatch) -> Result<()> {
        let mut tokens = covariances(mini_batch);
        let count = ((self.drop_fraction * tokens.len() as f64) as usize).max(1);
        tokens.retain(|&(token, covariance)| {
            let (ratio, ratio_derivative) = token.wide_ratio();
            let clipped = self.clip.ppo_loss(token.advantage, ratio, ratio_derivative).clipped;
            !clipped && self.min_covariance < covariance && covariance < self.max_covariance
        });
        tokens.sort_by_key(|(token, _)| random_key(token.id));
        self.dropped = tokens.iter().take(count).map(|(token, _)| token.id).collect();
        Ok(())
    }

    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64> {
        Ok(aggregate(batch, gradient, metrics, ["actor/ppo_kl", "actor/pg_clipfrac"], |token| {
            let (ratio, ratio_derivative) = token.wide_ratio();
            let dropped = self.dropped.contains(&token.id);
            let advantage = if dropped { 0.0 } else { token.advantage };
            let ClippedLoss { loss, derivative, .. } = self.clip.ppo_loss(advantage, ratio, ratio_derivative);
            TokenLoss { loss, derivative, metrics: [-token.log_ratio(), dropped.into()] }
        }))
    }
}

/// Returns a token's random number: the output of SplitMix64 at the token's position, seeded by its sequence's key.
fn random_key(token: TokenId) -> u64 {
    let increment = (token.position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut state = token.sequence_key.wrapping_add(increment);
    state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ (state >> 31)
}
