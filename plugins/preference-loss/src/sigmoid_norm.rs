//! DPO with each response's log-ratio divided by its length; TRL's `sigmoid_norm`.
//!
//! A pair's loss is `-log σ(beta m)`.

use rlhf_core::{Needs, Pair, Param, Params, Plugin, PreferenceLoss, Result, Side};

use crate::gap::{Loss, beta, logistic, of_means};

pub struct SigmoidNorm {
    beta: f64,
}

impl Plugin for SigmoidNorm {
    const NAME: &str = "sigmoid_norm";
    const ABOUT: &str = "DPO on the mean log-ratios";
    const PARAMS: &[Param] = &[Param::new("beta", "0.1", "how closely the policy is held to the reference")];
    const NEEDS: Needs = Needs::REFERENCE;

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { beta: beta(params)? })
    }
}

impl PreferenceLoss for SigmoidNorm {
    fn loss(&self, pair: &Pair) -> Loss {
        of_means(pair, self.beta, logistic)
    }

    fn reward(&self, side: &Side) -> f64 {
        self.beta * side.log_ratio()
    }
}
