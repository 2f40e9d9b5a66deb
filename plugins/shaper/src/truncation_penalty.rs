//! Penalises a response that was cut off at the length limit. verl has no counterpart.

use rlhf_core::{Param, Params, Plugin, Response, Result, Shaper};

pub struct TruncationPenalty {
    penalty: f64,
}

impl Plugin for TruncationPenalty {
    const NAME: &str = "truncation_penalty";
    const ABOUT: &str = "A penalty for reaching the length limit without an end-of-sequence token";
    const PARAMS: &[Param] = &[Param::new("penalty", "1.0", "the penalty; its sign is ignored")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { penalty: params.number("penalty", "finite", |_| true)?.abs() })
    }
}

impl Shaper for TruncationPenalty {
    fn shape(&mut self, response: &Response, rewards: &mut [f32]) -> Result<()> {
        if response.truncated {
            rewards[response.last_token()] -= self.penalty as f32;
        }
        Ok(())
    }
}
