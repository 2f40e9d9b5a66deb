//! Odds ratio preference optimisation (Hong et al. 2024, arXiv:2403.07691), which has no reference.
//!
//! A pair's loss is `-beta log σ(log odds(chosen) - log odds(rejected))`, from the mean log-probabilities. The paper
//! adds the chosen response's likelihood, as `nll_coef=1` does; TRL's also covers the prompt.

use rlhf_core::{Pair, Param, Params, Plugin, PreferenceLoss, Result, Side};

use crate::gap::{Loss, NLL_COEF, beta, logistic, mean, nll_coef, plus_nll};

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
    fn loss(&self, pair: &Pair) -> Loss {
        let [chosen, rejected] = [&pair.chosen, &pair.rejected].map(log_odds);
        let (value, slope) = logistic(chosen.0 - rejected.0);
        let slopes = [chosen.1, -rejected.1].map(|inner| self.beta * slope * inner);
        plus_nll((self.beta * value, slopes), pair, self.nll_coef)
    }

    fn reward(&self, side: &Side) -> f64 {
        self.beta * mean(side)
    }
}

/// With its derivative by the score. A certain response would have infinite odds.
fn log_odds(side: &Side) -> (f64, f64) {
    let log_prob = mean(side).clamp(f64::NEG_INFINITY, -1e-7);
    let miss = -log_prob.exp_m1();
    (log_prob - miss.ln(), (miss * side.length as f64).recip())
}
