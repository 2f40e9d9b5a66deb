//! Simple preference optimisation (Meng et al. 2024, arXiv:2405.14734), which is reference-free; TRL's `simpo`.
//!
//! With `z = beta m - simpo_gamma`, a pair's loss is `-(1 - ε) log σ(z) - ε log σ(-z)`. `nll_coef` is TRL's
//! `cpo_alpha`, and 0 in the paper.

use rlhf_core::{Pair, Param, Params, Plugin, PreferenceLoss, Result, Side};

use crate::shared::{
    NLL_COEF, PairLoss, beta, label_smoothing, loss_on_means, mean_log_ratio, nll_coef, plus_nll,
    smoothed_neg_log_sigmoid,
};

pub struct Simpo {
    beta: f64,
    gamma: f64,
    smoothing: f64,
    nll_coef: f64,
}

impl Plugin for Simpo {
    const NAME: &str = "simpo";
    const ABOUT: &str = "SimPO: a margin between the mean log-probabilities, with no reference policy";
    const PARAMS: &[Param] = &[
        Param::new("beta", "2.0", "scales the mean log-probabilities"),
        Param::new("simpo_gamma", "0.5", "the target margin between the two responses"),
        Param::new("label_smoothing", "0", "the weight of the opposite label"),
        NLL_COEF,
    ];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self {
            beta: beta(params)?,
            gamma: params.number("simpo_gamma", "finite", |_| true)?,
            smoothing: label_smoothing(params)?,
            nll_coef: nll_coef(params)?,
        })
    }
}

impl PreferenceLoss for Simpo {
    fn loss(&self, pair: &Pair) -> PairLoss {
        let smoothed = |gap| smoothed_neg_log_sigmoid(gap - self.gamma, 1.0 - self.smoothing, self.smoothing);
        plus_nll(loss_on_means(pair, self.beta, smoothed), pair, self.nll_coef)
    }

    fn reward(&self, side: &Side) -> f64 {
        self.beta * mean_log_ratio(side)
    }
}
