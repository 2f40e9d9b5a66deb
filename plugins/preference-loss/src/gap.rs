//! What the losses share: most are a function of one gap between the two responses.

use rlhf_core::{Pair, Param, Params, Result, Side};

/// A loss, and its derivatives by the chosen score and by the rejected one.
pub type Loss = (f64, [f64; 2]);

pub const NLL_COEF: Param = Param::new("nll_coef", "0", "adds this times the chosen response's mean -log p");

pub fn beta(params: &Params) -> Result<f64> {
    params.number("beta", "above 0", |value| value > 0.0)
}

pub fn nll_coef(params: &Params) -> Result<f64> {
    params.number("nll_coef", "0 or more", |value| value >= 0.0)
}

pub fn label_smoothing(params: &Params) -> Result<f64> {
    params.number("label_smoothing", "at least 0 and below 0.5", |value| (0.0..0.5).contains(&value))
}

/// `-log σ(x)`, and its derivative.
pub fn logistic(x: f64) -> (f64, f64) {
    ((-x).max(0.0) + (-x.abs()).exp().ln_1p(), -(1.0 + x.exp()).recip())
}

/// `right × -log σ(x) + wrong × -log σ(-x)`, and its derivative.
pub fn two_sided(x: f64, [right, wrong]: [f64; 2]) -> (f64, f64) {
    let up = logistic(x);
    let down = logistic(-x);
    (right * up.0 + wrong * down.0, right * up.1 - wrong * down.1)
}

/// `loss(beta × h)`, where `loss` gives a value and its derivative.
pub fn of_sums(pair: &Pair, beta: f64, loss: impl Fn(f64) -> (f64, f64)) -> Loss {
    let (value, slope) = loss(beta * (pair.chosen.log_ratio() - pair.rejected.log_ratio()));
    (value, [beta * slope, -beta * slope])
}

/// `loss(beta × m)`
pub fn of_means(Pair { chosen, rejected, .. }: &Pair, beta: f64, loss: impl Fn(f64) -> (f64, f64)) -> Loss {
    let (value, slope) = loss(beta * (mean(chosen) - mean(rejected)));
    (value, [beta * slope / chosen.length as f64, -beta * slope / rejected.length as f64])
}

/// Of the log-ratio; with no reference, of the log-probability.
pub fn mean(side: &Side) -> f64 {
    side.log_ratio() / side.length as f64
}

/// For a loss with no reference.
pub fn plus_nll((value, [chosen, rejected]): Loss, pair: &Pair, coefficient: f64) -> Loss {
    (value - coefficient * mean(&pair.chosen), [chosen - coefficient / pair.chosen.length as f64, rejected])
}
