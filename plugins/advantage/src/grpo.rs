//! Group relative policy optimisation (Shao et al. 2024, arXiv:2402.03300); verl's `grpo`.
//!
//! Every token gets `(R - group mean) / (group std + 1e-6)`, where `R` is the sum of its sequence's rewards. As in
//! verl, a group of one has mean 0 and std 1, so it keeps its raw reward. Unlike in verl, where rounding is divided by
//! the epsilon, a group of equal rewards gets exactly 0.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Param, Params, Plugin, Result};

use crate::stats::{mean, spread, variance};

pub struct Grpo {
    divide: bool,
}

impl Plugin for Grpo {
    const NAME: &str = "grpo";
    const ABOUT: &str = "Each reward relative to its group's mean and spread";
    const ALIASES: &[&str] = &["grpo_vectorized"];
    const NEEDS: Needs = Needs::GROUPS;
    const PARAMS: &[Param] =
        &[Param::new("norm_adv_by_std_in_grpo", "true", "divide by the group's std; false gives Dr. GRPO")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { divide: params.get("norm_adv_by_std_in_grpo")? })
    }
}

impl Advantage for Grpo {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let mut scores = batch.scores();
        for members in batch.groups() {
            let group: Vec<f64> = members.iter().map(|&member| scores[member]).collect();
            let (centre, std) = if group.len() == 1 { (0.0, 1.0) } else { (mean(&group), variance(&group).sqrt()) };
            let scale = if self.divide { std + 1e-6 } else { 1.0 };
            members.iter().for_each(|&member| scores[member] = (scores[member] - centre) / scale);
        }
        spread(batch, &scores, advantages);
        returns.copy_from_slice(advantages);
        Ok(())
    }
}
