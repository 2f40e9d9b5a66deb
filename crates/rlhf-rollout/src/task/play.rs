//! One episode that is under way.

use std::sync::Arc;
use std::time::Duration;

use rand::Rng;
use rlhf_model::stream;
use serde_json::Value;

use super::watchdog::Watchdog;
use crate::completion::{Recording, Service};

pub struct Play {
    pub service: Arc<Service>,
    pub recording: Arc<Recording>,
    pub timeout: Duration,
}

impl Play {
    /// All its columns.
    pub fn row(&self) -> Value {
        self.recording.example.row.all_columns().into_owned().into()
    }

    /// For the user's code, apart from the model's own stream.
    pub fn seed(&self) -> u32 {
        stream(self.recording.key.map(|word| !word)).random()
    }

    pub fn watchdog(&self) -> Watchdog<'_> {
        Watchdog::new(&self.recording, self.timeout)
    }
}
