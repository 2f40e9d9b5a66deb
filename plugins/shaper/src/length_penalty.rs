//! A cost for length: for each trained token, and for entering DAPO's overlong buffer (Yu et al. 2025,
//! arXiv:2503.14476), which is verl's `overlong_buffer_cfg`.
//!
//! The buffer is the last `overlong_len` tokens before the limit. Its penalty rises from 0 to `penalty_factor` across
//! it.

use rlhf_core::{Param, Params, Plugin, Response, Result, Shaper};

pub struct LengthPenalty {
    per_token: f64,
    buffer: usize,
    factor: f64,
    limit: usize,
}

impl Plugin for LengthPenalty {
    const NAME: &str = "length_penalty";
    const ABOUT: &str = "A cost for each token, and DAPO's overlong buffer";
    const PARAMS: &[Param] = &[
        Param::new("per_token", "auto", "the cost of a token; auto is 0.001, or 0 with an overlong buffer"),
        Param::new("overlong_len", "0", "the buffer's length in tokens; 0 for none"),
        Param::new("penalty_factor", "1.0", "the penalty at the buffer's end"),
        Param::new("max_resp_len", "0", "where the buffer ends; 0 for the run's limit"),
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
        rewards
            .iter_mut()
            .zip(response.mask)
            .filter(|(_, trained)| **trained)
            .for_each(|(reward, _)| *reward -= self.per_token as f32);
        if self.buffer > 0 {
            let limit = if self.limit > 0 { self.limit } else { response.max_tokens };
            let free = limit
                .checked_sub(self.buffer)
                .ok_or_else(|| format!("`overlong_len` is more than the limit of {limit} tokens; lower it"))?;
            let excess = response.tokens.len().saturating_sub(free) as f64;
            rewards[response.last_token()] -= (self.factor * excess / self.buffer as f64) as f32;
        }
        Ok(())
    }
}
