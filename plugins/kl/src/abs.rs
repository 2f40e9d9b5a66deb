//! The absolute value of the log-ratio; verl's `abs`.
//!
//! The estimate is `|d|`, with `d = log_prob - ref_log_prob`. Its derivative at 0 is taken to be 0.

use rlhf_core::{Kl, Params, Plugin, Result};

pub struct Abs;

impl Plugin for Abs {
    const NAME: &str = "abs";
    const ABOUT: &str = "|d|, where d is the log-ratio of the policy to the reference";

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl Kl for Abs {
    fn divergence(&self, log_prob: f64, ref_log_prob: f64) -> (f64, f64) {
        let d = log_prob - ref_log_prob;
        (d.abs(), if d == 0.0 { 0.0 } else { d.signum() })
    }
}
