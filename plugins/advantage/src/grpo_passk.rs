//! Pass@k optimisation (Tang et al. 2025, arXiv:2503.19595); verl's `grpo_passk`.
//!
//! A group's best response gets `(best R - second best R) / (group std + 1e-6)`, and the rest get 0.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Param, Params, Plugin, Result};

use crate::grpo::{EPSILON, NORM_BY_STD, scale};
use crate::stats::{by_group, per_token, write};

pub struct GrpoPassK {
    norm_by_std: bool,
}

impl Plugin for GrpoPassK {
    const NAME: &str = "grpo_passk";
    const ABOUT: &str = "Pass@k: a group's best response gets its lead over the second best, and the rest get 0";
    const NEEDS: Needs = Needs::GROUPS;
    const PARAMS: &[Param] = &[NORM_BY_STD];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { norm_by_std: params.get("norm_adv_by_std_in_grpo")? })
    }
}

impl Advantage for GrpoPassK {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        if batch.groups().iter().any(|members| members.len() < 2) {
            return Err("a group is too small: each needs at least 2 responses; raise rollout.n".into());
        }
        let scores = by_group(batch, batch.scores(), |group, _| {
            let mut ranked = group.to_vec();
            let scale = scale(group, self.norm_by_std.then_some(EPSILON));
            ranked.sort_by(|a, b| b.total_cmp(a));
            let second_best = ranked[1];
            // Only the best response can exceed the second best, so the others are clamped to 0.
            for score in group {
                *score = (*score - second_best).clamp(0.0, f64::INFINITY) / scale;
            }
        });
        write(per_token(batch, &scores), [advantages, returns]);
        Ok(())
    }
}
