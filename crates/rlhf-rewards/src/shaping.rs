//! Turns an episode's score into a reward for each token.

use anyhow::{Context, Result};
use rlhf_data::{Episode, TokenRewards, Tokenizer};
use rlhf_track::Metrics;

use crate::plugin::with_plugin_response;
use crate::rewards::Rewards;

impl Rewards {
    /// Puts each episode's score on its last trained token, and lets the shapers change the token rewards. Each
    /// shaper's change to the total is recorded as a detail of the score and as a metric.
    pub fn shape(
        &mut self,
        episodes: &mut [Episode],
        tokenizer: &Tokenizer,
        max_response_length: usize,
        metrics: &mut Metrics,
    ) -> Result<()> {
        let count = episodes.len() as f64;
        let total = |rewards: &[f32]| rewards.iter().copied().map(f64::from).sum::<f64>();
        for episode in episodes {
            let mut rewards = vec![0.0; episode.tokens.len()];
            let mut changes = Vec::new();
            let shaped = with_plugin_response(episode, &episode.text, tokenizer, max_response_length, |response| {
                rewards[response.last_token()] = episode.score.value as f32;
                for shaper in &mut self.shapers {
                    let before = total(&rewards);
                    shaper.shape(response, &mut rewards)?;
                    changes.push(total(&rewards) - before);
                }
                Ok(())
            });
            shaped.with_context(|| episode.example.row.origin.to_string())?;
            episode.score.rewards = TokenRewards::new(&rewards);
            for (shaper, change) in self.shapers.iter().zip(changes) {
                episode.score.details.add(&shaper.descriptor().name, change);
                metrics.add(format!("shaper/{}", shaper.descriptor().name), change / count);
            }
        }
        Ok(())
    }
}
