//! SLiC's hinge on DPO's gap (Liu et al. 2023, arXiv:2309.06657); TRL's `hinge`.
//!
//! A pair's loss is `max(0, 1 - beta h)`.

use rlhf_core::{Needs, Pair, Param, Params, Plugin, PreferenceLoss, Result, Side};

use crate::gap::{Loss, beta, of_sums};

pub struct Hinge {
    beta: f64,
}

impl Plugin for Hinge {
    const NAME: &str = "hinge";
    const ABOUT: &str = "A hinge on DPO's gap";
    const PARAMS: &[Param] = &[Param::new("beta", "0.1", "how closely the policy is held to the reference")];
    const NEEDS: Needs = Needs::REFERENCE;

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { beta: beta(params)? })
    }
}

impl PreferenceLoss for Hinge {
    fn loss(&self, pair: &Pair) -> Loss {
        // Not `max`, which would turn a NaN into 0.
        of_sums(pair, self.beta, |gap| if gap >= 1.0 { (0.0, 0.0) } else { (1.0 - gap, -1.0) })
    }

    fn reward(&self, side: &Side) -> f64 {
        self.beta * side.log_ratio()
    }
}
