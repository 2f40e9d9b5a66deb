//! A coefficient that never changes; verl's `kl_ctrl.type=fixed`, and its `kl_loss_coef`.

use rlhf_core::{KlControl, Param, Params, Plugin, Progress, Result};

pub struct FixedKl {
    coefficient: f64,
}

impl Plugin for FixedKl {
    const NAME: &str = "fixed_kl";
    const ABOUT: &str = "A constant KL coefficient";
    const ALIASES: &[&str] = &["fixed"];
    const PARAMS: &[Param] = &[Param::new("kl_coef", "0.001", "the coefficient")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { coefficient: params.number("kl_coef", "0 or more", |value| value >= 0.0)? })
    }
}

impl KlControl for FixedKl {
    fn coefficient(&mut self, _: &Progress) -> Result<f64> {
        Ok(self.coefficient)
    }
}
