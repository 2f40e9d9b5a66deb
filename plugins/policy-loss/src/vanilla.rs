//! PPO's clipped objective (Schulman et al. 2017, arXiv:1707.06347) with the dual clip (Ye et al. 2019,
//! arXiv:1912.09729); verl's `vanilla`.
//!
//! With `r = exp(clamp(log_prob - old_log_prob, ±20))`, a token's loss is `max(-A r, -A clip(r))`, and at most
//! `-A clip_ratio_c` when `A < 0`. Metrics are means over the mini-batch's unmasked tokens.

use rlhf_core::{LossBatch, Param, Params, Plugin, PolicyLoss, Report, Result};

const MAX_LOG_RATIO: f64 = 20.0;

pub struct Vanilla {
    low: f64,
    high: f64,
    dual: f64,
}

impl Plugin for Vanilla {
    const NAME: &str = "vanilla";
    const ABOUT: &str = "PPO's clipped objective, with the dual clip";
    const PARAMS: &[Param] = &[
        Param::new("clip_ratio_low", "0.2", "the ratio is clipped below at 1 minus this"),
        Param::new("clip_ratio_high", "0.2", "the ratio is clipped above at 1 plus this"),
        Param::new("clip_ratio_c", "3.0", "the largest ratio that counts when the advantage is negative"),
    ];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self {
            low: params.number("clip_ratio_low", "0 or more", |value| value >= 0.0)?,
            high: params.number("clip_ratio_high", "0 or more", |value| value >= 0.0)?,
            dual: params.number("clip_ratio_c", "above 1", |value| value > 1.0)?,
        })
    }
}

impl PolicyLoss for Vanilla {
    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64> {
        let (mut total, mut kl, mut clipped_tokens, mut capped_tokens) = (0.0, 0.0, 0.0, 0.0);
        for token in batch.trained_tokens() {
            let advantage = f64::from(batch.advantages[token]);
            let unclamped = f64::from(batch.log_probs[token]) - f64::from(batch.old_log_probs[token]);
            let log_ratio = unclamped.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO);
            let plain = -advantage * log_ratio.exp();
            let bounded = -advantage * log_ratio.exp().clamp(1.0 - self.low, 1.0 + self.high);
            let cap = -advantage * self.dual;

            let (clipped, capped) = (bounded > plain, advantage < 0.0 && plain > cap);
            let (loss, slope) = match (capped, clipped) {
                (true, _) => (cap, 0.0),
                (_, true) => (bounded, 0.0),
                _ if unclamped.abs() > MAX_LOG_RATIO => (plain, 0.0),
                _ => (plain, plain),
            };
            let weight = f64::from(batch.weights[token]) * f64::from(batch.importance[token]);
            total += weight * loss;
            gradient[token] = (weight * slope) as f32;
            kl -= log_ratio;
            clipped_tokens += f64::from(clipped);
            capped_tokens += f64::from(capped);
        }
        let tokens = batch.total_tokens.max(1) as f64;
        metrics.add("actor/pg_clipfrac", clipped_tokens / tokens);
        metrics.add("actor/ppo_kl", kl / tokens);
        metrics.add("actor/pg_clipfrac_lower", capped_tokens / tokens);
        Ok(total)
    }
}
