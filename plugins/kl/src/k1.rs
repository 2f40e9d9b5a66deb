//! The plain log-ratio (k1 in Schulman's "Approximating KL Divergence", 2020); verl's `kl`.
//!
//! `d = log_prob - ref_log_prob`. It is unbiased but noisy, and suits a penalty in the reward. In the loss its
//! expected gradient is zero.

use rlhf_core::{Kl, Params, Plugin, Result};

pub struct K1;

impl Plugin for K1 {
    const NAME: &str = "kl";
    const ABOUT: &str = "The log-ratio d to the reference";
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
