//! Group policy gradient (Chu et al. 2025, arXiv:2504.02546); verl's advantage estimator `gpg`.
//!
//! Every token gets `(R - group mean) × sequences / max(1, sequences whose R is not 0)`, counted over the whole batch.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Params, Plugin, Result};

use crate::stats::{baseline, by_group, per_token, write};

pub struct Gpg;

impl Plugin for Gpg {
    const NAME: &str = "gpg";
    const ABOUT: &str = "Each reward minus its group's mean, scaled up when rewards are sparse";
    const NEEDS: Needs = Needs::GROUPS;

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl Advantage for Gpg {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let scores = batch.scores();
        let nonzero_count = scores.iter().filter(|&&score| score != 0.0).count();
        let scale = scores.len() as f64 / nonzero_count.max(1) as f64;
        let scores = by_group(batch, scores, |group, _| {
            let baseline = baseline(group);
            for score in group {
                *score = (*score - baseline) * scale;
            }
        });
        write(per_token(batch, &scores), [advantages, returns]);
        Ok(())
    }
}
