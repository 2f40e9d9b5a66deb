//! Odds ratio preference optimisation (Hong et al. 2024, arXiv:2403.07691), which needs no reference policy.
//!
//! A pair's loss is `-beta log σ(log odds(chosen) - log odds(rejected))`, where the odds come from each response's mean
//! log-probability. The paper adds the chosen response's negative log-likelihood, and `nll_coef=1` does the same. TRL's
//! version of that term also covers the prompt.

use rlhf_core::{Pair, Param, Params, Plugin, PreferenceLoss, Result, Side};

use crate::shared::{NLL_COEF, PairLoss, beta, mean_log_ratio, neg_log_sigmoid, nll_coef, plus_nll};

pub struct Orpo {
    beta: f64,
    nll_coef: f64,
}

impl Plugin for Orpo {
    const NAME: &str = "orpo";
    const ABOUT: &str = "ORPO's odds-ratio term, with no reference; nll_coef=1 adds the paper's likelihood term";
    const PARAMS: &[Param] = &[Param::new("beta", "0.1", "the weight of the odds ratio"), NLL_COEF];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { beta: beta(params)?, nll_coef: nll_coef(params)? })
    }
}

impl PreferenceLoss for Orpo {
    fn loss(&self, pair: &Pair) -> PairLoss {
        let (chosen_odds, chosen_derivative) = log_odds(&pair.chosen);
        let (rejected_odds, rejected_derivative) = log_odds(&pair.rejected);
        let (value, derivative) = neg_log_sigmoid(chosen_odds - rejected_odds);
        let derivatives = [chosen_derivative, -rejected_derivative].map(|inner| self.beta * derivative * inner);
        plus_nll((self.beta * value, derivatives), pair, self.nll_coef)
    }

    fn reward(&self, side: &Side) -> f64 {
        self.beta * mean_log_ratio(side)
    }
}

/// Returns the response's log-odds, and their derivative with respect to its score.
fn log_odds(side: &Side) -> (f64, f64) {
    // A probability of 1 would have infinite odds.
    let log_prob = mean_log_ratio(side).clamp(f64::NEG_INFINITY, -1e-7);
    let one_minus_p = -log_prob.exp_m1();
    (log_prob - one_minus_p.ln(), (one_minus_p * side.length as f64).recip())
}
