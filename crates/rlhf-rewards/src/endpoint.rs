//! A reward that is served over HTTP. `docs/rewards.md` describes the request and the reply.

use std::fmt;

use anyhow::{Result, bail};
use rlhf_data::Episode;
use rlhf_settings::Settings;
use serde_json::{Value, json};

use crate::arguments::compute_score_arguments;
use crate::http::{JsonClient, MAX_CONCURRENT_REQUESTS};
use crate::outcomes::{Outcomes, RewardOutput};

const TOKEN_VARIABLE: &str = "RLHF_REWARD_TOKEN";

pub struct RewardEndpoint {
    client: JsonClient,
    /// The number of responses in one request.
    batch_size: usize,
    /// The number of concurrent requests from this rank.
    workers: usize,
}

impl RewardEndpoint {
    /// Returns `None` if `reward.http.url` is not set.
    pub fn new(settings: &Settings, workers: usize) -> Result<Option<Self>> {
        let http = &settings.reward.http;
        let Some(url) = &http.url else { return Ok(None) };
        let client = JsonClient::new(url, "reward.http.url", TOKEN_VARIABLE, http.retries, settings.reward.timeout)?;
        Ok(Some(Self { client, batch_size: http.batch_size, workers: workers.min(MAX_CONCURRENT_REQUESTS) }))
    }

    pub(crate) fn score(&self, episodes: &[&Episode], outcomes: &Outcomes) -> Result<()> {
        let indices = Vec::from_iter(0..episodes.len());
        let requests: Vec<&[usize]> = indices.chunks(self.batch_size).collect();
        let error_context = format!("the reward endpoint {} failed", self.client.url);
        outcomes.run_jobs(&mut vec![(); self.workers], requests.len(), |(), request| {
            let items = requests[request].iter().map(|&index| request_item(episodes[index])).collect();
            outcomes.record_call(requests[request], self.request_scores(items), &error_context);
        })
    }

    fn request_scores(&self, items: Vec<Value>) -> Result<Vec<Result<RewardOutput>>> {
        let count = items.len();
        let body = self.client.post(&json!({"items": items}), |_| false)?;
        let reply: Value = serde_json::from_str(&body).unwrap_or_default();
        // The reply is either an object with `scores`, or the list itself.
        match reply.get("scores").unwrap_or(&reply).as_array() {
            Some(scores) if scores.len() == count => Ok(scores.iter().map(RewardOutput::from_json).collect()),
            _ => bail!("its reply is not JSON with {count} finite `scores`: {}", self.client.excerpt(&body)),
        }
    }
}

fn request_item(episode: &Episode) -> Value {
    let mut item = compute_score_arguments(episode);
    item["prompt"] = json!(episode.example.row.prompt);
    item
}

impl fmt::Display for RewardEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, with up to {} responses in each request", self.client.url, self.batch_size)
    }
}
