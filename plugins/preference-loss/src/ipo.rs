//! Identity preference optimisation (Azar et al. 2023, arXiv:2310.12036); TRL's `ipo`.
//!
//! A pair's loss is `(m - 1 / (2 beta))²`. As in TRL, and unlike in the paper, each log-ratio is a mean over tokens.

use rlhf_core::{Needs, Pair, Param, Params, Plugin, PreferenceLoss, Result, Side};

use crate::shared::{PairLoss, beta, loss_on_means};

pub struct Ipo {
    beta: f64,
}

impl Plugin for Ipo {
    const NAME: &str = "ipo";
    const ABOUT: &str = "Regresses the gap between the mean log-ratios onto 1 / (2 beta)";
    const PARAMS: &[Param] =
        &[Param::new("beta", "0.1", "the strength of the KL regularisation towards the reference policy")];
    const NEEDS: Needs = Needs::REFERENCE;

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { beta: beta(params)? })
    }
}

impl PreferenceLoss for Ipo {
    fn loss(&self, pair: &Pair) -> PairLoss {
        let target = 0.5 / self.beta;
        loss_on_means(pair, 1.0, |gap| ((gap - target).powi(2), 2.0 * (gap - target)))
    }

    fn reward(&self, side: &Side) -> f64 {
        self.beta * side.log_ratio()
    }
}
