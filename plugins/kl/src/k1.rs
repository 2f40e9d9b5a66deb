//! The plain log-ratio (k1 in Schulman's "Approximating KL Divergence", 2020); verl's `kl`.
//!
//! The estimate is `log_prob - ref_log_prob`. It is unbiased but has high variance, and suits a KL penalty in the
//! reward. As a term of the loss, its expected gradient is zero.

use rlhf_core::{Kl, Params, Plugin, Result};

pub struct K1;

impl Plugin for K1 {
    const NAME: &str = "kl";
    const ABOUT: &str = "The log-ratio of the policy to the reference (k1)";
    const ALIASES: &[&str] = &["k1"];

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl Kl for K1 {
    fn divergence(&self, log_prob: f64, ref_log_prob: f64) -> (f64, f64) {
        (log_prob - ref_log_prob, 1.0)
    }
}
