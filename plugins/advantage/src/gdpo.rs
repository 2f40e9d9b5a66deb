//! Group reward-decoupled normalisation (Liu et al. 2026, arXiv:2601.05242); verl's `gdpo`.
//!
//! Each reward component is normalised within its group as in `grpo`; their weighted sum is whitened. The components
//! are `score`, the reward's named details and each shaper's contribution. verl wants the keys named; here the default
//! is all of them. As in verl, a KL penalty in the reward is not among them.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Param, Params, Plugin, Result};

use crate::grpo::{DIVIDE, EPSILON, normalise};
use crate::stats::{by_group, per_token, whiten, write};

pub struct Gdpo {
    keys: Vec<String>,
    weights: Vec<f64>,
    divide: bool,
}

impl Plugin for Gdpo {
    const NAME: &str = "gdpo";
    const ABOUT: &str = "GRPO on each reward component, summed and whitened";
    const NEEDS: Needs = Needs::GROUPS.and(Needs::COMPONENTS);
    const PARAMS: &[Param] = &[
        Param::new("gdpo_reward_keys", "[]", "the components, as in [score,format]; all if empty"),
        Param::new("gdpo_reward_weights", "[]", "one for each key; 1 if empty"),
        DIVIDE,
    ];

    fn new(params: &Params) -> Result<Self> {
        let list = |name| -> Result<Vec<String>> {
            let text: String = params.get(name)?;
            Ok(text.split(['[', ']', ',']).map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect())
        };
        let keys = list("gdpo_reward_keys")?;
        let weights = list("gdpo_reward_weights")?
            .iter()
            .map(|weight| weight.parse().ok().filter(|weight: &f64| weight.is_finite()))
            .collect::<Option<Vec<_>>>();
        let weights = weights
            .filter(|weights| weights.is_empty() || weights.len() == keys.len())
            .ok_or("`gdpo_reward_weights` needs one number for each of `gdpo_reward_keys`")?;
        Ok(Self { keys, weights, divide: params.get("norm_adv_by_std_in_grpo")? })
    }
}

impl Advantage for Gdpo {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let known: Vec<&str> = batch.components.iter().map(|(name, _)| *name).collect();
        let keys = if self.keys.is_empty() { known.clone() } else { self.keys.iter().map(String::as_str).collect() };
        let mut total = vec![0.0; batch.group_ids.len()];
        for (index, key) in keys.into_iter().enumerate() {
            let (_, values) = batch
                .components
                .iter()
                .find(|(name, _)| *name == key)
                .ok_or_else(|| format!("there is no reward component `{key}`, only {}", known.join(", ")))?;
            let scores = by_group(batch, values.iter().copied().map(f64::from).collect(), |group, _| {
                normalise(group, self.divide.then_some(EPSILON))
            });
            let weight = self.weights.get(index).unwrap_or(&1.0);
            total.iter_mut().zip(scores).for_each(|(total, score)| *total += weight * score);
        }
        write(whiten(per_token(batch, &total), batch.mask)?, [advantages, returns]);
        Ok(())
    }
}
