//! REINFORCE++ (Hu 2025, arXiv:2501.03262); verl's `reinforce_plus_plus`.
//!
//! The return is the discounted reward-to-go, and the advantage is the whitened return.

use rlhf_core::{Advantage, AdvantageBatch, Param, Params, Plugin, Result};

use crate::stats::{rewards_to_go, whiten, write};

pub struct ReinforcePlusPlus {
    gamma: f64,
}

impl Plugin for ReinforcePlusPlus {
    const NAME: &str = "reinforce_plus_plus";
    const ABOUT: &str = "The reward-to-go, whitened over the batch";
    const PARAMS: &[Param] = &[Param::new("gamma", "1.0", "the per-token discount factor")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { gamma: params.number("gamma", "from 0 to 1", |value| (0.0..=1.0).contains(&value))? })
    }
}

impl Advantage for ReinforcePlusPlus {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let to_go = rewards_to_go(batch, self.gamma);
        write(whiten(to_go.clone(), batch.mask)?, [advantages]);
        write(to_go, [returns]);
        Ok(())
    }
}
