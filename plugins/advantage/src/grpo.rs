//! Group relative policy optimisation (Shao et al. 2024, arXiv:2402.03300); verl's `grpo`.
//!
//! Every token gets `(R - group mean) / (group std + epsilon)`. As in verl, a group of one has mean 0 and std 1, so
//! it keeps its raw reward. Unlike in verl, where rounding is divided by the epsilon, equal rewards get exactly 0.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Param, Params, Plugin, Result};

use crate::stats::{baseline, by_group, per_token, std, write};

pub const DIVIDE: Param =
    Param::new("norm_adv_by_std_in_grpo", "true", "divide by the group's std; false gives Dr. GRPO");

/// verl's.
pub const EPSILON: f64 = 1e-6;

pub struct Grpo {
    /// `None` does not divide.
    epsilon: Option<f64>,
}

impl Plugin for Grpo {
    const NAME: &str = "grpo";
    const ABOUT: &str = "Each reward relative to its group's mean and spread";
    const ALIASES: &[&str] = &["grpo_vectorized"];
    const NEEDS: Needs = Needs::GROUPS;
    const PARAMS: &[Param] = &[DIVIDE, Param::new("epsilon", "1e-6", "added to that std; TRL adds 1e-4")];

    fn new(params: &Params) -> Result<Self> {
        let epsilon = params.number("epsilon", "above 0", |value| value > 0.0)?;
        Ok(Self { epsilon: params.get::<bool>("norm_adv_by_std_in_grpo")?.then_some(epsilon) })
    }
}

impl Advantage for Grpo {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let scores = by_group(batch, batch.scores(), |group, _| normalise(group, self.epsilon));
        write(per_token(batch, &scores), [advantages, returns]);
        Ok(())
    }
}

pub fn normalise(group: &mut [f64], epsilon: Option<f64>) {
    let centre = baseline(group);
    let scale = scale(group, epsilon);
    group.iter_mut().for_each(|score| *score = (*score - centre) / scale);
}

pub fn scale(group: &[f64], epsilon: Option<f64>) -> f64 {
    let spread = if group.len() == 1 { 1.0 } else { std(group) };
    epsilon.map_or(1.0, |epsilon| spread + epsilon)
}
