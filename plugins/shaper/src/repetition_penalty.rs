//! Penalises repeated n-grams (Yeo et al. 2025, arXiv:2502.03373), as TRL's repetition penalty reward does.
//!
//! The penalty is `max_penalty × (1 - distinct n-grams / n-grams)`, over token ids. An n-gram that contains a masked
//! token is not counted.

use std::collections::HashSet;

use rlhf_core::{Param, Params, Plugin, Response, Result, Shaper};

pub struct RepetitionPenalty {
    ngram_size: usize,
    penalty: f64,
}

impl Plugin for RepetitionPenalty {
    const NAME: &str = "repetition_penalty";
    const ABOUT: &str = "A penalty for the fraction of n-grams that are repeats";
    const PARAMS: &[Param] = &[
        Param::new("ngram_size", "3", "the number of tokens in an n-gram"),
        Param::new("max_penalty", "1.0", "the penalty if every n-gram were a repeat; its sign is ignored"),
    ];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self {
            ngram_size: params.get::<std::num::NonZeroUsize>("ngram_size")?.get(),
            penalty: params.number("max_penalty", "finite", |_| true)?.abs(),
        })
    }
}

impl Shaper for RepetitionPenalty {
    fn shape(&mut self, response: &Response, rewards: &mut [f32]) -> Result<()> {
        let windows = response.tokens.windows(self.ngram_size).zip(response.mask.windows(self.ngram_size));
        let ngrams: Vec<&[u32]> = windows.filter(|(_, mask)| !mask.contains(&false)).map(|(ngram, _)| ngram).collect();
        let repeats = ngrams.len() - ngrams.iter().collect::<HashSet<_>>().len();
        let penalty = self.penalty * repeats as f64 / ngrams.len().max(1) as f64;
        rewards[response.last_token()] -= penalty as f32;
        Ok(())
    }
}
