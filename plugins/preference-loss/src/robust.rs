//! Robust DPO (Chowdhury et al. 2024, arXiv:2403.00409); TRL's `robust`. It is unbiased when a fraction `ε` of the
//! labels is flipped.
//!
//! A pair's loss is `(-(1 - ε) log σ(beta h) + ε log σ(-beta h)) / (1 - 2 ε)`.

use rlhf_core::{Needs, Pair, Param, Params, Plugin, PreferenceLoss, Result, Side};

use crate::shared::{PairLoss, beta, label_smoothing, loss_on_sums, smoothed_neg_log_sigmoid};

pub struct Robust {
    beta: f64,
    noise: f64,
}

impl Plugin for Robust {
    const NAME: &str = "robust";
    const ABOUT: &str = "DPO for noisy preference labels";
    const PARAMS: &[Param] = &[
        Param::new("beta", "0.1", "the strength of the KL regularisation towards the reference policy"),
        Param::new("label_smoothing", "0", "the fraction of labels that are flipped"),
    ];
    const NEEDS: Needs = Needs::REFERENCE;

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { beta: beta(params)?, noise: label_smoothing(params)? })
    }
}

impl PreferenceLoss for Robust {
    fn loss(&self, pair: &Pair) -> PairLoss {
        let label_weight = (1.0 - self.noise) / (1.0 - 2.0 * self.noise);
        let flipped_weight = -self.noise / (1.0 - 2.0 * self.noise);
        loss_on_sums(pair, self.beta, |gap| smoothed_neg_log_sigmoid(gap, label_weight, flipped_weight))
    }

    fn reward(&self, side: &Side) -> f64 {
        self.beta * side.log_ratio()
    }
}
