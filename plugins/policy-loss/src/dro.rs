//! Direct reward optimisation, as a token loss; verl's `dro`.
//!
//! A token's loss is `-A log_prob + dro_beta d² / 2`. verl has no default for `dro_beta`.

use rlhf_core::{LossBatch, Param, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{TokenLoss, aggregate};

pub struct Dro {
    beta: f64,
}

impl Plugin for Dro {
    const NAME: &str = "dro";
    const ABOUT: &str = "The policy gradient, with a quadratic penalty on the log-ratio to the old policy";
    const PARAMS: &[Param] = &[Param::new("dro_beta", "0.1", "the weight of the penalty")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { beta: params.number("dro_beta", "above 0", |value| value > 0.0)? })
    }
}

impl PolicyLoss for Dro {
    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64> {
        Ok(aggregate(batch, gradient, metrics, ["actor/ppo_kl"], |token| {
            let d = token.log_ratio();
            TokenLoss {
                loss: 0.5 * self.beta * d * d - token.advantage * token.log_prob,
                derivative: self.beta * d - token.advantage,
                metrics: [-d],
            }
        }))
    }
}
