//! What an agent or the tool loop needs to run one episode.

use std::sync::Arc;
use std::time::Duration;

use rand::Rng;
use rlhf_model::stream;
use rlhf_serve::{CompletionService, Recording};
use serde_json::Value;

use super::EpisodePlace;
use super::watchdog::EpisodeWatchdog;

pub struct EpisodeContext {
    pub service: Arc<CompletionService>,
    pub recording: Arc<Recording>,
    /// `rollout.timeout`
    pub timeout: Duration,
    pub place: EpisodePlace,
}

impl EpisodeContext {
    /// Returns the episode's row, with all its columns.
    pub fn row_json(&self) -> Value {
        self.recording.example.row.all_columns().into_owned().into()
    }

    /// Returns a seed for the user's code, which is independent of the model's random stream.
    pub fn seed(&self) -> u32 {
        stream(self.recording.key.map(|word| !word)).random()
    }

    pub fn watchdog(&self) -> EpisodeWatchdog<'_> {
        EpisodeWatchdog::new(&self.recording, self.timeout)
    }
}
