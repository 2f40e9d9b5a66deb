//! Detects that the user's code hangs. Time spent waiting for the model does not count, so slow hardware fails no
//! episode.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rlhf_process::python::timeout_message;
use rlhf_serve::Recording;

const POLL_INTERVAL: Duration = Duration::from_millis(25);

pub struct EpisodeWatchdog<'a> {
    recording: &'a Recording,
    timeout: Duration,
    /// The episode's number of requests at the last tick, or `None` if it was waiting for the model.
    request_count: Option<usize>,
    last_activity: Instant,
}

impl<'a> EpisodeWatchdog<'a> {
    pub fn new(recording: &'a Recording, timeout: Duration) -> Self {
        Self { recording, timeout, request_count: None, last_activity: Instant::now() }
    }

    /// Sleeps briefly, and then fails if the episode has not used the model for longer than the timeout.
    pub async fn tick(&mut self) -> Result<()> {
        tokio::time::sleep(POLL_INTERVAL).await;
        let request_count = self.recording.request_count_if_idle();
        if request_count.is_none() || request_count != self.request_count {
            self.request_count = request_count;
            self.last_activity = Instant::now();
        }
        ensure!(self.last_activity.elapsed() <= self.timeout, timeout_message(self.timeout, "rollout.timeout"));
        Ok(())
    }
}
