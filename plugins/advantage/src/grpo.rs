//! Group relative policy optimisation (Shao et al. 2024, arXiv:2402.03300); verl's `grpo`.
//!
//! Every token gets `(R - group mean) / (group std + epsilon)`. As in verl, a group of one has mean 0 and std 1, so it
//! keeps its raw reward. A group of equal rewards gets exactly 0 here, whereas verl divides the mean's rounding error
//! by epsilon.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Param, Params, Plugin, Result};

use crate::stats::{baseline, by_group, per_token, std, write};

pub const NORM_BY_STD: Param =
    Param::new("norm_adv_by_std_in_grpo", "true", "divide by the group's standard deviation; false gives Dr. GRPO");

/// The constant that verl adds to the standard deviation.
pub const EPSILON: f64 = 1e-6;

pub struct Grpo {
    /// This is added to the standard deviation. With `None`, advantages are not divided by it (Dr. GRPO).
    epsilon: Option<f64>,
}

impl Plugin for Grpo {
    const NAME: &str = "grpo";
    const ABOUT: &str = "Each reward normalised by its group's mean and standard deviation";
    const ALIASES: &[&str] = &["grpo_vectorized"];
    const NEEDS: Needs = Needs::GROUPS;
    const PARAMS: &[Param] =
        &[NORM_BY_STD, Param::new("epsilon", "1e-6", "added to the standard deviation; TRL adds 1e-4")];

    fn new(params: &Params) -> Result<Self> {
        let epsilon = params.number("epsilon", "above 0", |value| value > 0.0)?;
        let norm_by_std: bool = params.get("norm_adv_by_std_in_grpo")?;
        Ok(Self { epsilon: norm_by_std.then_some(epsilon) })
    }
}

impl Advantage for Grpo {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let scores = by_group(batch, batch.scores(), |group, _| normalise(group, self.epsilon));
        write(per_token(batch, &scores), [advantages, returns]);
        Ok(())
    }
}

/// Subtracts the group's baseline from each score, and divides by [`scale`].
pub fn normalise(group: &mut [f64], epsilon: Option<f64>) {
    let baseline = baseline(group);
    let scale = scale(group, epsilon);
    for score in group {
        *score = (*score - baseline) / scale;
    }
}

/// Returns the group's standard deviation plus `epsilon`, or 1 if `epsilon` is `None`.
pub fn scale(group: &[f64], epsilon: Option<f64>) -> f64 {
    let std_dev = if group.len() == 1 { 1.0 } else { std(group) };
    epsilon.map_or(1.0, |epsilon| std_dev + epsilon)
}
