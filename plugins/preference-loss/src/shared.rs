//! The parameters and formulas that the preference losses share.

use rlhf_core::{Pair, Param, Params, Result, Side};

/// A pair's loss, and its derivatives with respect to the chosen score and the rejected score.
pub type PairLoss = (f64, [f64; 2]);

pub const NLL_COEF: Param =
    Param::new("nll_coef", "0", "the weight of an added SFT loss: the chosen response's mean -log p");

pub fn beta(params: &Params) -> Result<f64> {
    params.number("beta", "above 0", |value| value > 0.0)
}

pub fn nll_coef(params: &Params) -> Result<f64> {
    params.number("nll_coef", "0 or more", |value| value >= 0.0)
}

pub fn label_smoothing(params: &Params) -> Result<f64> {
    params.number("label_smoothing", "at least 0 and below 0.5", |value| (0.0..0.5).contains(&value))
}

/// Returns `-log σ(x)` and its derivative.
pub fn neg_log_sigmoid(x: f64) -> (f64, f64) {
    let value = (-x).max(0.0) + (-x.abs()).exp().ln_1p();
    let derivative = -(1.0 + x.exp()).recip();
    (value, derivative)
}

/// Returns `-label_weight × log σ(x) - flipped_weight × log σ(-x)` and its derivative.
pub fn smoothed_neg_log_sigmoid(x: f64, label_weight: f64, flipped_weight: f64) -> (f64, f64) {
    let (label_loss, label_derivative) = neg_log_sigmoid(x);
    let (flipped_loss, flipped_derivative) = neg_log_sigmoid(-x);
    let value = label_weight * label_loss + flipped_weight * flipped_loss;
    let derivative = label_weight * label_derivative - flipped_weight * flipped_derivative;
    (value, derivative)
}

/// Applies `loss`, which returns a value and its derivative, to `beta × h`: the gap between the summed log-ratios.
pub fn loss_on_sums(pair: &Pair, beta: f64, loss: impl Fn(f64) -> (f64, f64)) -> PairLoss {
    let (value, derivative) = loss(beta * (pair.chosen.log_ratio() - pair.rejected.log_ratio()));
    (value, [beta * derivative, -beta * derivative])
}

/// Applies `loss`, which returns a value and its derivative, to `beta × m`: the gap between the mean log-ratios.
pub fn loss_on_means(Pair { chosen, rejected, .. }: &Pair, beta: f64, loss: impl Fn(f64) -> (f64, f64)) -> PairLoss {
    let (value, derivative) = loss(beta * (mean_log_ratio(chosen) - mean_log_ratio(rejected)));
    (value, [beta * derivative / chosen.length as f64, -beta * derivative / rejected.length as f64])
}

/// Returns the response's mean log-ratio per token. For a loss without a reference policy, that is its mean
/// log-probability.
pub fn mean_log_ratio(side: &Side) -> f64 {
    side.log_ratio() / side.length as f64
}

/// Adds `coefficient` times the chosen response's mean negative log-likelihood to `loss`. It is only for losses without
/// a reference policy.
pub fn plus_nll(loss: PairLoss, pair: &Pair, coefficient: f64) -> PairLoss {
    let (mut value, [mut chosen_derivative, rejected_derivative]) = loss;
    value -= coefficient * mean_log_ratio(&pair.chosen);
    chosen_derivative -= coefficient / pair.chosen.length as f64;
    (value, [chosen_derivative, rejected_derivative])
}
