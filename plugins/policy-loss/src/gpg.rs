//! The plain policy gradient (Chu et al. 2025, arXiv:2504.02546); verl's policy loss `gpg`.
//!
//! A token's loss is `-A log_prob`.

use rlhf_core::{LossBatch, Needs, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{TokenLoss, aggregate};

pub struct Gpg;

impl Plugin for Gpg {
    const NAME: &str = "gpg";
    const ABOUT: &str = "The plain policy gradient, with no ratio and no clip";
    const NEEDS: Needs = Needs::ONLY_ADVANTAGED;

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl PolicyLoss for Gpg {
    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64> {
        Ok(aggregate(batch, gradient, metrics, [], |token| TokenLoss {
            loss: -token.advantage * token.log_prob,
            derivative: -token.advantage,
            metrics: [],
        }))
    }
}
