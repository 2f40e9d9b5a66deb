//! A cost for repeating oneself (Yeo et al. 2025, arXiv:2502.03373), as in TRL's repetition penalty reward.
//!
//! `max_penalty × (1 - distinct n-grams / n-grams)`, over token ids. An n-gram that holds a masked token is not
//! counted.

use std::collections::HashSet;

use rlhf_core::{Param, Params, Plugin, Response, Result, Shaper};

pub struct RepetitionPenalty {
    size: usize,
    penalty: f64,
}

impl Plugin for RepetitionPenalty {
    const NAME: &str = "repetition_penalty";
    const ABOUT: &str = "A cost for the share of n-grams that are repeats";
    const PARAMS: &[Param] = &[
        Param::new("ngram_size", "3", "tokens in an n-gram"),
        Param::new("max_penalty", "1.0", "the cost if all were repeats; its sign is ignored"),
    ];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self {
            size: params.get::<std::num::NonZeroUsize>("ngram_size")?.get(),
            penalty: params.number("max_penalty", "finite", |_| true)?.abs(),
        })
    }
}

impl Shaper for RepetitionPenalty {
    fn shape(&mut self, response: &Response, rewards: &mut [f32]) -> Result<()> {
        let windows = response.tokens.windows(self.size).zip(response.mask.windows(self.size));
        let ngrams: Vec<&[u32]> = windows.filter(|(_, mask)| !mask.contains(&false)).map(|(ngram, _)| ngram).collect();
        let repeats = ngrams.len() - ngrams.iter().collect::<HashSet<_>>().len();
        rewards[response.last_token()] -= (self.penalty * repeats as f64 / ngrams.len().max(1) as f64) as f32;
        Ok(())
    }
}
