//! REINFORCE++ with a group baseline (Hu 2025, arXiv:2501.03262); verl's `reinforce_plus_plus_baseline`.
//!
//! Every token gets `R - group mean`, and the result is whitened over the batch.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Params, Plugin, Result};

use crate::stats::{baseline, by_group, per_token, subtract, whiten, write};

pub struct ReinforcePlusPlusBaseline;

impl Plugin for ReinforcePlusPlusBaseline {
    const NAME: &str = "reinforce_plus_plus_baseline";
    const ABOUT: &str = "Each reward minus its group's mean, whitened over the batch";
    const NEEDS: Needs = Needs::GROUPS;

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl Advantage for ReinforcePlusPlusBaseline {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let scores = by_group(batch, batch.scores(), |group, _| subtract(group, baseline(group)));
        write(whiten(per_token(batch, &scores), batch.mask)?, [advantages, returns]);
        Ok(())
    }
}
