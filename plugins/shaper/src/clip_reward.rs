//! Clips the sum of a response's rewards, by adjusting the reward of its last unmasked token. verl has no counterpart.

use rlhf_core::{Param, Params, Plugin, Response, Result, Shaper};

pub struct ClipReward {
    min: f64,
    max: f64,
}

impl Plugin for ClipReward {
    const NAME: &str = "clip_reward";
    const ABOUT: &str = "Clips a response's total reward";
    const PARAMS: &[Param] =
        &[Param::new("min", "-1.0", "the minimum total reward"), Param::new("max", "1.0", "the maximum total reward")];

    fn new(params: &Params) -> Result<Self> {
        let min = params.number("min", "finite", |_| true)?;
        Ok(Self { min, max: params.number("max", "at least `min`", |value| value >= min)? })
    }
}

impl Shaper for ClipReward {
    fn shape(&mut self, response: &Response, rewards: &mut [f32]) -> Result<()> {
        let last = response.last_token();
        let total = rewards.iter().copied().map(f64::from).sum::<f64>();
        let other_rewards = total - f64::from(rewards[last]);
        rewards[last] = (total.clamp(self.min, self.max) - other_rewards) as f32;
        Ok(())
    }
}
