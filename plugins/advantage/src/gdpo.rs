//! Group reward-decoupled normalisation (Liu et al. 2026, arXiv:2601.05242); verl's `gdpo`.
//!
//! Each reward component is normalised within its group as in `grpo`, and their weighted sum is whitened. The
//! components are `score`, the details that the reward reported, and each shaper's contribution. verl requires the keys
//! to be listed, whereas here all components are used by default. As in verl, a KL penalty in the reward is not a
//! component.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Param, Params, Plugin, Result};

use crate::grpo::{EPSILON, NORM_BY_STD, normalise};
use crate::stats::{by_group, per_token, whiten, write};

pub struct Gdpo {
    keys: Vec<String>,
    weights: Vec<f64>,
    norm_by_std: bool,
}

impl Plugin for Gdpo {
    const NAME: &str = "gdpo";
    const ABOUT: &str = "GRPO on each reward component, summed and whitened";
    const NEEDS: Needs = Needs::GROUPS.and(Needs::COMPONENTS);
    const PARAMS: &[Param] = &[
        Param::new("gdpo_reward_keys", "[]", "the reward components to use, as in [score,format]; all if empty"),
        Param::new("gdpo_reward_weights", "[]", "one weight for each key; all 1 if empty"),
        NORM_BY_STD,
    ];

    fn new(params: &Params) -> Result<Self> {
        let list = |name| -> Result<Vec<String>> {
            let text: String = params.get(name)?;
            Ok(text.split(['[', ']', ',']).map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect())
        };
        let keys = list("gdpo_reward_keys")?;
        let invalid = "`gdpo_reward_weights` needs one number for each of `gdpo_reward_keys`";
        let mut weights = Vec::new();
        for text in list("gdpo_reward_weights")? {
            match text.parse::<f64>() {
                Ok(weight) if weight.is_finite() => weights.push(weight),
                _ => return Err(invalid.into()),
            }
        }
        if !weights.is_empty() && weights.len() != keys.len() {
            return Err(invalid.into());
        }
        Ok(Self { keys, weights, norm_by_std: params.get("norm_adv_by_std_in_grpo")? })
    }
}

impl Advantage for Gdpo {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let available: Vec<&str> = batch.components.iter().map(|(name, _)| *name).collect();
        let keys =
            if self.keys.is_empty() { available.clone() } else { self.keys.iter().map(String::as_str).collect() };
        let mut total = vec![0.0; batch.group_ids.len()];
        for (index, key) in keys.into_iter().enumerate() {
            let Some((_, values)) = batch.components.iter().find(|(name, _)| *name == key) else {
                return Err(format!("there is no reward component `{key}`, only {}", available.join(", ")).into());
            };
            let scores = by_group(batch, values.iter().copied().map(f64::from).collect(), |group, _| {
                normalise(group, self.norm_by_std.then_some(EPSILON))
            });
            let weight = self.weights.get(index).unwrap_or(&1.0);
            for (total, score) in total.iter_mut().zip(scores) {
                *total += weight * score;
            }
        }
        write(whiten(per_token(batch, &total), batch.mask)?, [advantages, returns]);
        Ok(())
    }
}
