//! DPO that is unbiased when a share `ε` of the labels is wrong (Chowdhury et al. 2024, arXiv:2403.00409); TRL's
//! `robust`.
//!
//! A pair's loss is `(-(1 - ε) log σ(beta h) + ε log σ(-beta h)) / (1 - 2 ε)`.

use rlhf_core::{Needs, Pair, Param, Params, Plugin, PreferenceLoss, Result, Side};

use crate::gap::{Loss, beta, label_smoothing, of_sums, two_sided};

pub struct Robust {
    beta: f64,
    noise: f64,
}

impl Plugin for Robust {
    const NAME: &str = "robust";
    const ABOUT: &str = "DPO for labels of which some are wrong";
    const PARAMS: &[Param] = &[
        Param::new("beta", "0.1", "how closely the policy is held to the reference"),
        Param::new("label_smoothing", "0", "the share of wrong labels"),
    ];
    const NEEDS: Needs = Needs::REFERENCE;

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { beta: beta(params)?, noise: label_smoothing(params)? })
    }
}

impl PreferenceLoss for Robust {
    fn loss(&self, pair: &Pair) -> Loss {
        let weights = [1.0 - self.noise, -self.noise].map(|weight| weight / (1.0 - 2.0 * self.noise));
        of_sums(pair, self.beta, |gap| two_sided(gap, weights))
    }

    fn reward(&self, side: &Side) -> f64 {
        self.beta * side.log_ratio()
    }
}
