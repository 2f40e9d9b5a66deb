//! DPO with each response's log-ratio divided by its length; TRL's `sigmoid_norm`.
//!
//! A pair's loss is `-log σ(beta m)`.

use rlhf_core::{Needs, Pair, Param, Params, Plugin, PreferenceLoss, Result, Side};

use crate::shared::{PairLoss, beta, loss_on_means, neg_log_sigmoid};

pub struct SigmoidNorm {
    beta: f64,
}

impl Plugin for SigmoidNorm {
    const NAME: &str = "sigmoid_norm";
    const ABOUT: &str = "DPO with length-normalised log-ratios";
    const PARAMS: &[Param] =
        &[Param::new("beta", "0.1", "the strength of the KL regularisation towards the reference policy")];
    const NEEDS: Needs = Needs::REFERENCE;

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { beta: beta(params)? })
    }
}

impl PreferenceLoss for SigmoidNorm {
    fn loss(&self, pair: &Pair) -> PairLoss {
        loss_on_means(pair, self.beta, neg_log_sigmoid)
    }

    fn reward(&self, side: &Side) -> f64 {
        self.beta * side.log_ratio()
    }
}
