//! ReMax (Li et al. 2023, arXiv:2310.10505); verl's `remax`.
//!
//! The return is the reward-to-go. The advantage is the return minus the reward of the greedy response to the same
//! prompt.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Params, Plugin, Result};

use crate::stats::{per_token, rewards_to_go, write};

pub struct Remax;

impl Plugin for Remax {
    const NAME: &str = "remax";
    const ABOUT: &str = "The reward-to-go minus the greedy response's reward";
    const NEEDS: Needs = Needs::BASELINES;

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl Advantage for Remax {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let to_go = rewards_to_go(batch, 1.0);
        let baselines = Vec::from_iter(batch.baselines.iter().copied().map(f64::from));
        let token_baselines = per_token(batch, &baselines);
        write(to_go.clone().zip(token_baselines).map(|(to_go, baseline)| to_go - baseline), [advantages]);
        write(to_go, [returns]);
        Ok(())
    }
}
