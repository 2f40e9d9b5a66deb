//! Half the squared log-ratio (k2 in Schulman's "Approximating KL Divergence", 2020); verl's `mse`.
//!
//! The estimate is `d² / 2`, with `d = log_prob - ref_log_prob`. It is biased, but its gradient is unbiased.

use rlhf_core::{Kl, Params, Plugin, Result};

pub struct Mse;

impl Plugin for Mse {
    const NAME: &str = "mse";
    const ABOUT: &str = "Half the squared log-ratio of the policy to the reference (k2)";
    const ALIASES: &[&str] = &["k2"];

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl Kl for Mse {
    fn divergence(&self, log_prob: f64, ref_log_prob: f64) -> (f64, f64) {
        let d = log_prob - ref_log_prob;
        (0.5 * d * d, d)
    }
}
