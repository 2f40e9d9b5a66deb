//! Notices that a user's code hangs. The model's own time is not held against it, so a slow machine fails no episode.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rlhf_process::python::timed_out;

use crate::completion::Recording;

const PAUSE: Duration = Duration::from_millis(25);

pub struct Watchdog<'a> {
    recording: &'a Recording,
    limit: Duration,
    requests: Option<usize>,
    since: Instant,
}

impl<'a> Watchdog<'a> {
    pub fn new(recording: &'a Recording, limit: Duration) -> Self {
        Self { recording, limit, requests: None, since: Instant::now() }
    }

    /// Waits a moment, and fails if the episode has left the model idle for too long.
    pub async fn tick(&mut self) -> Result<()> {
        tokio::time::sleep(PAUSE).await;
        let requests = self.recording.requests_if_idle();
        if requests.is_none() || requests != self.requests {
            (self.requests, self.since) = (requests, Instant::now());
        }
        ensure!(self.since.elapsed() <= self.limit, timed_out(self.limit, "rollout.timeout"));
        Ok(())
    }
}
