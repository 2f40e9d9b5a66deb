//! Simple preference optimisation (Meng et al. 2024, arXiv:2405.14734), which has no reference; TRL's `simpo`.
//!
//! With `z = beta m - simpo_gamma`, a pair's loss is `-(1 - ε) log σ(z) - ε log σ(-z)`. `nll_coef` is TRL's
//! `cpo_alpha`, and 0 in the paper.

use rlhf_core::{Pair, Param, Params, Plugin, PreferenceLoss, Result, Side};

use crate::gap::{Loss, NLL_COEF, beta, label_smoothing, mean, nll_coef, of_means, plus_nll, two_sided};

pub struct Simpo {
    beta: f64,
    gamma: f64,
    smoothing: f64,
    nll_coef: f64,
}

impl Plugin for Simpo {
    const NAME: &str = "simpo";
    const ABOUT: &str = "A margin between the mean log-probabilities, with no reference";
    const PARAMS: &[Param] = &[
        Param::new("beta", "2.0", "scales the mean log-probabilities"),
        Param::new("simpo_gamma", "0.5", "the margin"),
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
    fn loss(&self, pair: &Pair) -> Loss {
        let smoothed = |gap| two_sided(gap - self.gamma, [1.0 - self.smoothing, self.smoothing]);
        plus_nll(of_means(pair, self.beta, smoothed), pair, self.nll_coef)
    }

    fn reward(&self, side: &Side) -> f64 {
        self.beta * mean(side)
    }
}
