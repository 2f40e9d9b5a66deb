//! The plain policy gradient (Chu et al. 2025, arXiv:2504.02546); verl's policy loss `gpg`.
//!
//! A token's loss is `-A log_prob`.

use rlhf_core::{LossBatch, Needs, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{Term, sum};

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
        Ok(sum(batch, gradient, metrics, [], |token| Term {
            loss: -token.advantage * token.log_prob,
            slope: -token.advantage,
            metrics: [],
        }))
    }
}
