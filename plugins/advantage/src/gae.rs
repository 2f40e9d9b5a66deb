//! Generalised advantage estimation (Schulman et al. 2015, arXiv:1506.02438); verl's `gae`.
//!
//! `δₜ = rₜ + γ Vₜ₊₁ - Vₜ` and `Aₜ = δₜ + γ λ Aₜ₊₁`, with value 0 after the last token. The return is `A + V`; the
//! advantage is then whitened over the batch. Masked tokens are skipped, and any reward on them is dropped.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Param, Params, Plugin, Result};

use crate::stats::{each_sequence, whiten, write};

pub struct Gae {
    gamma: f64,
    lam: f64,
}

impl Plugin for Gae {
    const NAME: &str = "gae";
    const ABOUT: &str = "Generalised advantage estimation, with a critic";
    const NEEDS: Needs = Needs::VALUES;
    const PARAMS: &[Param] = &[
        Param::new("gamma", "1.0", "the per-token discount factor"),
        Param::new("lam", "1.0", "GAE's lambda: 1 gives Monte Carlo returns, and 0 the one-step TD error"),
    ];

    fn new(params: &Params) -> Result<Self> {
        let fraction = |name| params.number(name, "from 0 to 1", |value| (0.0..=1.0).contains(&value));
        Ok(Self { gamma: fraction("gamma")?, lam: fraction("lam")? })
    }
}

impl Advantage for Gae {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let unwhitened = each_sequence(batch, |_, tokens| {
            let mut unwhitened = vec![0.0; tokens.len()];
            let mut next_value = 0.0;
            let mut advantage = 0.0;
            for token in tokens.clone().rev().filter(|&token| batch.mask[token]) {
                let value = f64::from(batch.values[token]);
                let delta = f64::from(batch.rewards[token]) + self.gamma * next_value - value;
                advantage = delta + self.gamma * self.lam * advantage;
                unwhitened[token - tokens.start] = advantage;
                next_value = value;
            }
            unwhitened
        });
        let targets = unwhitened.clone().zip(batch.values).map(|(advantage, &value)| advantage + f64::from(value));
        write(targets, [returns]);
        write(whiten(unwhitened, batch.mask)?, [advantages]);
        Ok(())
    }
}
