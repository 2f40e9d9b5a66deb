//! Penalises length in two ways: for each unmasked token, and for entering DAPO's overlong buffer (Yu et al. 2025,
//! arXiv:2503.14476; verl's `overlong_buffer_cfg`).
//!
//! The buffer is the last `overlong_len` tokens before the length limit. Its penalty rises linearly from 0 at its start
//! to `penalty_factor` at its end.

use rlhf_core::{Param, Params, Plugin, Response, Result, Shaper};

pub struct LengthPenalty {
    per_token: f64,
    buffer: usize,
    factor: f64,
    /// Where the buffer ends, or 0 for the run's response length limit.
    limit: usize,
}

impl Plugin for LengthPenalty {
    const NAME: &str = "length_penalty";
    const ABOUT: &str = "A penalty for each token, or DAPO's penalty for overlong responses";
    const PARAMS: &[Param] = &[
        Param::new("per_token", "auto", "the penalty for each token; auto is 0.001, or 0 with an overlong buffer"),
        Param::new("overlong_len", "0", "the overlong buffer's length in tokens; 0 for none"),
        Param::new("penalty_factor", "1.0", "the penalty at the buffer's end"),
        Param::new("max_resp_len", "0", "where the buffer ends; 0 for the run's response length limit"),
    ];

    fn new(params: &Params) -> Result<Self> {
        let buffer = params.get("overlong_len")?;
        let per_token = match params.get::<String>("per_token")?.as_str() {
            "auto" if buffer > 0 => 0.0,
            "auto" => 0.001,
            _ => params.number("per_token", "0 or more", |value| value >= 0.0)?,
        };
        Ok(Self {
            per_token,
            buffer,
            factor: params.number("penalty_factor", "0 or more", |value| value >= 0.0)?,
            limit: params.get("max_resp_len")?,
        })
    }
}

impl Shaper for LengthPenalty {
    fn shape(&mut self, response: &Response, rewards: &mut [f32]) -> Result<()> {
        for (reward, &is_trained) in rewards.iter_mut().zip(response.mask) {
            if is_trained {
                *reward -= self.per_token as f32;
            }
        }
        if self.buffer > 0 {
            let limit = if self.limit > 0 { self.limit } else { response.max_tokens };
            let buffer_start = limit
                .checked_sub(self.buffer)
                .ok_or_else(|| format!("`overlong_len` is more than the limit of {limit} tokens; lower it"))?;
            let excess = response.tokens.len().saturating_sub(buffer_start) as f64;
            rewards[response.last_token()] -= (self.factor * excess / self.buffer as f64) as f32;
        }
        Ok(())
    }
}
