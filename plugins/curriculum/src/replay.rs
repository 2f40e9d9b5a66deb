//! Experience replay: trains again on recent groups whose episodes had different scores (Sun et al. 2025,
//! arXiv:2506.05316).
//!
//! The groups were sampled by an older policy, so the host weights their tokens by truncated importance ratios
//! (`algorithm.importance`).

use std::collections::VecDeque;

use rand::SeedableRng;
use rand::seq::index;
use rand_chacha::ChaCha8Rng;
use rlhf_core::{Curriculum, Group, Needs, Param, Params, Plugin, Result, Selection};

use crate::take_number;

pub struct Replay {
    fraction: f64,
    max_age: u64,
    /// The oldest group comes first.
    buffer: VecDeque<StoredGroup>,
}

struct StoredGroup {
    batch: u64,
    episodes: Vec<u8>,
}

impl Plugin for Replay {
    const NAME: &str = "replay";
    const ABOUT: &str = "Trains again on recent groups that had a signal, with importance correction";
    const PARAMS: &[Param] = &[
        Param::new("fraction", "0.5", "the most groups that are replayed, as a fraction of the batch's rows"),
        Param::new("max_age", "4", "for how many batches a group is kept"),
    ];
    const NEEDS: Needs = Needs::EPISODES;

    fn new(params: &Params) -> Result<Self> {
        Ok(Self {
            fraction: params.number("fraction", "from 0 to 1", |value| (0.0..=1.0).contains(&value))?,
            max_age: params.get("max_age")?,
            buffer: VecDeque::new(),
        })
    }

    fn save(&self) -> Vec<u8> {
        let mut state = Vec::new();
        for group in &self.buffer {
            state.extend(group.batch.to_le_bytes());
            state.extend((group.episodes.len() as u64).to_le_bytes());
            state.extend(&group.episodes);
        }
        state
    }

    fn load(&mut self, mut state: &[u8]) -> Result<()> {
        while !state.is_empty() {
            let batch = take_number(&mut state)?;
            let length = take_number(&mut state)? as usize;
            let episodes = state.split_off(..length).ok_or("its saved state is cut short")?;
            self.buffer.push_back(StoredGroup { batch, episodes: episodes.into() });
        }
        Ok(())
    }
}

impl Curriculum for Replay {
    fn record(&mut self, group: &Group) -> Result<()> {
        if group.scores.iter().any(|&score| score != group.scores[0]) {
            self.buffer.push_back(StoredGroup { batch: group.batch, episodes: group.episodes.into() });
        }
        Ok(())
    }

    fn replay(&mut self, selection: &Selection) -> Result<Vec<Vec<u8>>> {
        self.buffer.retain(|group| selection.batch.saturating_sub(group.batch) <= self.max_age);
        let count = (self.fraction * selection.batch_size as f64).round() as usize;
        let mut rng = ChaCha8Rng::seed_from_u64(selection.seed);
        let chosen = index::sample(&mut rng, self.buffer.len(), count.min(self.buffer.len()));
        Ok(chosen.into_iter().map(|index| self.buffer[index].episodes.clone()).collect())
    }
}
