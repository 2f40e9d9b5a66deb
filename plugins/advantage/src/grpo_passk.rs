//! Pass@k optimisation (Tang et al. 2025, arXiv:2503.19595); verl's `grpo_passk`.
//!
//! A group's best response gets `(best R - second best R) / (group std + 1e-6)`, and the rest get 0.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Param, Params, Plugin, Result};

use crate::grpo::{DIVIDE, EPSILON, scale};
use crate::stats::{by_group, per_token, write};

pub struct GrpoPassK {
    divide: bool,
}

impl Plugin for GrpoPassK {
    const NAME: &str = "grpo_passk";
    const ABOUT: &str = "Only a group's best response, by its lead over the second";
    const NEEDS: Needs = Needs::GROUPS;
    const PARAMS: &[Param] = &[DIVIDE];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { divide: params.get("norm_adv_by_std_in_grpo")? })
    }
}

impl Advantage for GrpoPassK {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        if batch.groups().iter().any(|members| members.len() < 2) {
            return Err("a group is too small: each needs at least 2 responses; raise rollout.n".into());
        }
        let scores = by_group(batch, batch.scores(), |group, _| {
            let mut ranked = group.to_vec();
            let scale = scale(group, self.divide.then_some(EPSILON));
            ranked.sort_by(|a, b| b.total_cmp(a));
            // No response beats the second best but the best.
            group.iter_mut().for_each(|score| *score = (*score - ranked[1]).clamp(0.0, f64::INFINITY) / scale);
        });
        write(per_token(batch, &scores), [advantages, returns]);
        Ok(())
    }
}
