//! Turns an episode's score into a reward for each token.

use anyhow::{Context, Result};
use rlhf_data::{Episode, TokenRewards, Tokenizer};
use rlhf_track::Metrics;

use crate::plugin::with_plugin_response;
use crate::rewards::Rewards;

impl Rewards {
    /// Puts each turn's own score on its last token, and the rest of the episode's score on the last trained token. The
    /// shapers then change those token rewards. Each shaper's change to the total is recorded as a detail of the score
    /// and as a metric.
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
            let mut rewards = episode.turn_rewards();
            let mut changes = Vec::new();
            let shaped = with_plugin_response(episode, &episode.text, tokenizer, max_response_length, |response| {
                let last = &mut rewards[response.last_token()];
                let outcome = (episode.score.value - episode.total_turn_score()) as f32;
                *last = if *last == 0.0 { outcome } else { *last + outcome };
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
