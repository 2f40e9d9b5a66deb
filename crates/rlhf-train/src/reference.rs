//! A frozen model whose log-probabilities the policy is compared with: the KL's reference, or a teacher.

use std::collections::HashMap;

use anyhow::Result;
use rlhf_data::{Episode, StatsLevel};
use rlhf_model::{Model, PrefixHash};

use crate::micro_batcher::{MicroBatcher, Sequences};

/// The limit on the log-probabilities that are cached between epochs. Those of further rows are recomputed each time.
pub const CACHE_BYTES: usize = 64 << 20;
/// The size of a cache entry without its log-probabilities.
const ENTRY_BYTES: usize = 96;

pub struct ReferencePolicy {
    pub model: Model,
    /// The log-probabilities of stored sequences, by the index of their row and the hash of their tokens. Neither the
    /// rows nor the model change between epochs.
    cache: HashMap<(usize, PrefixHash), Vec<f32>>,
    cache_bytes: usize,
}

impl ReferencePolicy {
    pub fn new(model: Model) -> Self {
        Self { model, cache: HashMap::new(), cache_bytes: 0 }
    }

    /// The log-probability of each response token of each episode.
    pub(crate) fn log_probs(
        &mut self,
        episodes: &[Episode],
        batcher: &MicroBatcher,
        temperature: f64,
    ) -> Result<Vec<Vec<f32>>> {
        let sequences = Sequences::new(episodes);
        let cache_key = |index: usize| (episodes[index].example.index, sequences.all[index].key().hash());
        let mut log_probs = vec![Vec::new(); episodes.len()];
        let mut missing = Vec::new();
        for (index, slot) in log_probs.iter_mut().enumerate() {
            match self.cache.get(&cache_key(index)) {
                Some(cached) => slot.clone_from(cached),
                None => missing.push(index),
            }
        }

        let computed =
            batcher.token_stats(&self.model, &sequences, &missing, temperature, StatsLevel::LogProbs, "reference")?;
        for (index, stats) in computed {
            let new_size = self.cache_bytes + ENTRY_BYTES + size_of_val(&stats.log_probs[..]);
            if episodes[index].example.stored.is_some() && new_size <= CACHE_BYTES {
                self.cache_bytes = new_size;
                self.cache.insert(cache_key(index), stats.log_probs.clone());
            }
            log_probs[index] = stats.log_probs;
        }
        Ok(log_probs)
    }
}
