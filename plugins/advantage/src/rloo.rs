//! REINFORCE leave-one-out (Ahmadian et al. 2024, arXiv:2402.14740); verl's `rloo` and `rloo_vectorized`.
//!
//! Every token gets `R` minus the mean `R` of the other responses in its group. The two variants differ only for a
//! group of one, which keeps its raw reward under `rloo` and gets 0 under `rloo_vectorized`.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Params, Plugin, Result};

use crate::stats::{by_group, mean, per_token, write};

pub struct Rloo<const VECTORIZED: bool>;

impl<const VECTORIZED: bool> Plugin for Rloo<VECTORIZED> {
    const NAME: &str = if VECTORIZED { "rloo_vectorized" } else { "rloo" };
    const ABOUT: &str = if VECTORIZED {
        "The same as rloo, except that a group of one gets 0"
    } else {
        "Each reward minus the mean of the others in its group"
    };
    const NEEDS: Needs = Needs::GROUPS;

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl<const VECTORIZED: bool> Advantage for Rloo<VECTORIZED> {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let scores = by_group(batch, batch.scores(), |group, _| {
            let group_mean = mean(group);
            let size = group.len() as f64;
            if size > 1.0 || VECTORIZED {
                for score in group {
                    *score = (*score - group_mean) * size / (size - 1.0).max(1.0);
                }
            }
        });
        write(per_token(batch, &scores), [advantages, returns]);
        Ok(())
    }
}
