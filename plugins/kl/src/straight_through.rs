//! verl's straight-through estimators, whose names end in `+`. Each returns the value of the estimator that it wraps,
//! but the gradient of `mse`, which is an unbiased estimate of the KL's gradient.

use rlhf_core::{Kl, Params, Plugin, Result};

use crate::{abs, k1, low_var_kl, mse};

macro_rules! straight_through {
    ($($type:ident($inner:path) = $name:literal $(| $alias:literal)?;)+) => {$(
        pub struct $type;

        impl Plugin for $type {
            const NAME: &str = concat!($name, "+");
            const ABOUT: &str = concat!("The value of ", $name, ", with the unbiased gradient of mse");
            const ALIASES: &[&str] = &[$(concat!($alias, "+"))?];

            fn new(_: &Params) -> Result<Self> {
                Ok(Self)
            }
        }

        impl Kl for $type {
            const SURROGATE: bool = true;

            fn divergence(&self, log_prob: f64, ref_log_prob: f64) -> (f64, f64) {
                let (estimate, _) = $inner.divergence(log_prob, ref_log_prob);
                (estimate, log_prob - ref_log_prob)
            }
        }
    )+};
}

straight_through! {
    K1(k1::K1) = "kl" | "k1";
    Abs(abs::Abs) = "abs";
    Mse(mse::Mse) = "mse" | "k2";
    LowVarKl(low_var_kl::LowVarKl) = "low_var_kl" | "k3";
}
