//! The low-variance estimator (k3 in Schulman's "Approximating KL Divergence", 2020); verl's `low_var_kl`.
//!
//! The estimate is `exp(-d) + d - 1`, with `d = log_prob - ref_log_prob`, capped at 10. As in verl, a capped token has
//! a zero gradient, so it is no longer pulled towards the reference. verl also clamps `d` to ±20, which the cap makes
//! redundant.

use rlhf_core::{Kl, Params, Plugin, Result};

const CAP: f64 = 10.0;

pub struct LowVarKl;

impl Plugin for LowVarKl {
    const NAME: &str = "low_var_kl";
    const ABOUT: &str = "exp(-d) + d - 1 for the log-ratio d (k3): unbiased, non-negative and of low variance";
    const ALIASES: &[&str] = &["k3"];

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl Kl for LowVarKl {
    fn divergence(&self, log_prob: f64, ref_log_prob: f64) -> (f64, f64) {
        let d = log_prob - ref_log_prob;
        let ratio_minus_one = (-d).exp_m1();
        let estimate = ratio_minus_one + d;
        if estimate > CAP { (CAP, 0.0) } else { (estimate, -ratio_minus_one) }
    }
}
