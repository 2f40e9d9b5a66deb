//! A reward behind HTTP. `docs/rewards.md` gives the request and the reply.

use std::fmt;

use anyhow::{Context, Result};
use rlhf_data::Episode;
use rlhf_settings::Settings;
use serde_json::{Value, json};

use super::arguments::Arguments;
use super::http::Service;
use super::sheet::{Scored, Sheet};

const TOKEN: &str = "RLHF_REWARD_TOKEN";

pub struct Endpoint {
    service: Service,
    arguments: Arguments,
    batch_size: usize,
    workers: usize,
}

impl Endpoint {
    pub fn new(settings @ Settings { reward, .. }: &Settings, workers: usize) -> Result<Option<Self>> {
        let Some(url) = &reward.http.url else { return Ok(None) };
        let service = Service::new(url, "reward.http.url", TOKEN, reward.http.retries, reward.timeout)?;
        let batch_size = reward.http.batch_size;
        let arguments = Arguments::new(settings);
        Ok(Some(Self { service, arguments, batch_size, workers: workers.min(1024) }))
    }

    pub fn score(&self, batch: &[&Episode], sheet: &Sheet) -> Result<()> {
        let places = Vec::from_iter(0..batch.len());
        let requests: Vec<&[usize]> = places.chunks(self.batch_size).collect();
        sheet.share_out(&mut vec![(); self.workers], requests.len(), |(), request| {
            let scores = self.post(requests[request].iter().map(|&at| batch[at]));
            let scored = scores.map(|scores| scores.iter().map(Scored::from_json).collect());
            sheet.record_all(requests[request], scored, &format!("the reward endpoint {} failed", self.service.url));
        })
    }

    fn post<'a>(&self, members: impl ExactSizeIterator<Item = &'a Episode>) -> Result<Vec<Value>> {
        let item = |episode: &Episode| {
            let mut item = self.arguments.of(episode);
            item["prompt"] = json!(episode.example.row.prompt);
            item
        };
        let count = members.len();
        let text = self.service.post(&json!({"items": members.map(item).collect::<Vec<_>>()}), |_| false)?;
        let reply: Value = serde_json::from_str(&text).unwrap_or_default();
        let scores = reply.get("scores").unwrap_or(&reply).as_array().filter(|scores| scores.len() == count).cloned();
        scores.with_context(|| {
            format!("its reply is not JSON with {count} finite `scores`: {}", self.service.shown(&text))
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {} responses a request", self.service.url, self.batch_size)
    }
}
