//! KL-Cov (Cui et al. 2025, arXiv:2505.22617); verl's `kl_cov`.
//!
//! A token's loss is `-A exp(d)`. The few tokens with the largest covariance of `A` and `log_prob`, which drive entropy
//! collapse, also get the penalty `ppo_kl_coef |d|`. They are chosen from the whole mini-batch, whereas verl chooses
//! within each micro-batch.

use std::collections::HashSet;

use rlhf_core::{LossBatch, Needs, Param, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{TokenId, TokenLoss, aggregate, covariances};

pub struct KlCov {
    penalised_fraction: f64,
    coefficient: f64,
    penalised: HashSet<TokenId>,
}

impl Plugin for KlCov {
    const NAME: &str = "kl_cov";
    const ABOUT: &str = "The unclipped ratio, with a KL penalty on the tokens of highest covariance";
    const NEEDS: Needs = Needs::MINI_BATCH;
    const PARAMS: &[Param] = &[
        Param::new("kl_cov_ratio", "0.0002", "the fraction of tokens to penalise; at least one always is"),
        Param::new("ppo_kl_coef", "0.1", "the weight of the penalty"),
    ];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self {
            penalised_fraction: params
                .number("kl_cov_ratio", "above 0 and at most 1", |value| value > 0.0 && value <= 1.0)?,
            coefficient: params.number("ppo_kl_coef", "0 or more", |value| value >= 0.0)?,
            penalised: HashSet::new(),
        })
    }
}

impl PolicyLoss for KlCov {
    fn prepare(&mut self, mini_batch: &LossBatch) -> Result<()> {
        let mut tokens = covariances(mini_batch);
        tokens
            .sort_by(|(a, a_covariance), (b, b_covariance)| b_covariance.total_cmp(a_covariance).then(a.id.cmp(&b.id)));
        let count = ((self.penalised_fraction * tokens.len() as f64) as usize).max(1);
        self.penalised = tokens.iter().take(count).map(|(token, _)| token.id).collect();
        Ok(())
    }

    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64> {
        Ok(aggregate(batch, gradient, metrics, ["actor/ppo_kl"], |token| {
            let d = token.log_ratio();
            let penalty = if self.penalised.contains(&token.id) { self.coefficient } else { 0.0 };
            let (ratio, ratio_derivative) = token.wide_ratio();
            let sign = if d == 0.0 { 0.0 } else { d.signum() };
            TokenLoss {
                loss: penalty * d.abs() - token.advantage * ratio,
                derivative: penalty * sign - token.advantage * ratio_derivative,
                metrics: [d.abs()],
            }
        }))
    }
}
