//! On-policy RL with the optimal reward baseline (Hao et al. 2025, arXiv:2505.23585); verl's `opo`.
//!
//! Every token gets `R` minus its group's mean `R`, weighted by unmasked length. A group of one keeps its raw reward.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Params, Plugin, Result};

use crate::stats::{by_group, per_token, subtract, write};

pub struct Opo;

impl Plugin for Opo {
    const NAME: &str = "opo";
    const ABOUT: &str = "Each reward minus its group's length-weighted mean";
    const NEEDS: Needs = Needs::GROUPS;

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl Advantage for Opo {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let lengths: Vec<f64> =
            batch.sequences().map(|tokens| tokens.filter(|&token| batch.mask[token]).count() as f64).collect();
        let scores = by_group(batch, batch.scores(), |group, members| {
            if group.len() > 1 {
                // Subtracting one member's score first makes equal rewards give exactly 0.
                subtract(group, group[0]);
                let weighted_sum: f64 = group.iter().zip(members).map(|(score, &member)| score * lengths[member]).sum();
                let total_length: f64 = members.iter().map(|&member| lengths[member]).sum();
                subtract(group, weighted_sum / total_length.max(1.0));
            }
        });
        write(per_token(batch, &scores), [advantages, returns]);
        Ok(())
    }
}
