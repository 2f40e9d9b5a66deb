//! A coefficient that steers the KL towards a target (Ziegler et al. 2019, arXiv:1909.08593); verl's
//! `kl_ctrl.type=adaptive`.
//!
//! After each step the coefficient is multiplied by `1 + clamp(KL / target_kl - 1, ±0.2) × sequences / horizon`.

use rlhf_core::{KlControl, Param, Params, Plugin, Progress, Result};

pub struct AdaptiveKl {
    coefficient: f64,
    target: f64,
    horizon: f64,
}

impl Plugin for AdaptiveKl {
    const NAME: &str = "adaptive_kl";
    const ABOUT: &str = "A KL coefficient that steers the KL towards a target";
    const ALIASES: &[&str] = &["adaptive"];
    const PARAMS: &[Param] = &[
        Param::new("kl_coef", "0.001", "the initial coefficient"),
        Param::new("target_kl", "0.1", "the KL to steer towards"),
        Param::new("horizon", "10000", "the number of sequences over which the coefficient can change by 20%"),
    ];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self {
            coefficient: params.number("kl_coef", "above 0", |value| value > 0.0)?,
            target: params.number("target_kl", "above 0", |value| value > 0.0)?,
            horizon: params.number("horizon", "above 0", |value| value > 0.0)?,
        })
    }

    fn save(&self) -> Vec<u8> {
        self.coefficient.to_le_bytes().into()
    }

    fn load(&mut self, state: &[u8]) -> Result<()> {
        self.coefficient = f64::from_le_bytes(state.try_into().map_err(|_| "its saved state is not one number")?);
        Ok(())
    }
}

impl KlControl for AdaptiveKl {
    fn coefficient(&mut self, _: &Progress) -> Result<f64> {
        Ok(self.coefficient)
    }

    fn observe(&mut self, kl: f64, samples: u64) -> Result<()> {
        let relative_error = (kl / self.target - 1.0).clamp(-0.2, 0.2);
        let factor = 1.0 + relative_error * samples as f64 / self.horizon;
        if factor <= 0.0 {
            return Err(
                format!("a step of {samples} sequences would take the coefficient below 0; raise `horizon`").into()
            );
        }
        self.coefficient *= factor;
        Ok(())
    }
}
