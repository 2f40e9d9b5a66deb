//! SLiC's hinge on DPO's gap (Liu et al. 2023, arXiv:2309.06657); TRL's `hinge`.
//!
//! A pair's loss is `max(0, 1 - beta h)`.

use rlhf_core::{Needs, Pair, Param, Params, Plugin, PreferenceLoss, Result, Side};

use crate::shared::{PairLoss, beta, loss_on_sums};

pub struct Hinge {
    beta: f64,
}

impl Plugin for Hinge {
    const NAME: &str = "hinge";
    const ABOUT: &str = "SLiC's hinge loss on the gap between the log-ratios";
    const PARAMS: &[Param] =
        &[Param::new("beta", "0.1", "the strength of the KL regularisation towards the reference policy")];
    const NEEDS: Needs = Needs::REFERENCE;

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { beta: beta(params)? })
    }
}

impl PreferenceLoss for Hinge {
    fn loss(&self, pair: &Pair) -> PairLoss {
        // This avoids `f64::max`, which would hide a NaN by returning 0.
        loss_on_sums(pair, self.beta, |gap| if gap >= 1.0 { (0.0, 0.0) } else { (1.0 - gap, -1.0) })
    }

    fn reward(&self, side: &Side) -> f64 {
        self.beta * side.log_ratio()
    }
}
