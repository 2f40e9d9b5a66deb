//! Direct preference optimisation (Rafailov et al. 2023, arXiv:2305.18290); TRL's `sigmoid`.
//!
//! A pair's loss is `-log σ(beta h)`.

use rlhf_core::{Needs, Pair, Param, Params, Plugin, PreferenceLoss, Result, Side};

use crate::shared::{PairLoss, beta, loss_on_sums, neg_log_sigmoid};

pub struct Dpo {
    beta: f64,
}

impl Plugin for Dpo {
    const NAME: &str = "dpo";
    const ABOUT: &str = "Direct preference optimisation";
    const ALIASES: &[&str] = &["sigmoid"];
    const PARAMS: &[Param] =
        &[Param::new("beta", "0.1", "the strength of the KL regularisation towards the reference policy")];
    const NEEDS: Needs = Needs::REFERENCE;

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { beta: beta(params)? })
    }
}

impl PreferenceLoss for Dpo {
    fn loss(&self, pair: &Pair) -> PairLoss {
        loss_on_sums(pair, self.beta, neg_log_sigmoid)
    }

    fn reward(&self, side: &Side) -> f64 {
        self.beta * side.log_ratio()
    }
}
