//! A reward behind HTTP. `docs/rewards.md` gives the request and the reply.

use std::fmt;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use reqwest::blocking::Client;
use reqwest::{StatusCode, Url, redirect};
use rlhf_data::Episode;
use rlhf_dist::interrupt;
use rlhf_settings::Settings;
use rlhf_track::console::one_line;
use serde_json::{Value, json};

use super::arguments::Arguments;
use super::sheet::{Scored, Sheet};

/// Holds a bearer token. It is no setting, since settings are saved with the run.
const TOKEN: &str = "RLHF_REWARD_TOKEN";
const MOST_BYTES: u64 = 64 << 20;

pub struct Endpoint {
    url: Url,
    client: Client,
    arguments: Arguments,
    batch_size: usize,
    retries: usize,
    workers: usize,
    timeout: f64,
}

struct Failure {
    error: Error,
    may_pass: bool,
}

impl Endpoint {
    pub fn new(settings @ Settings { reward, .. }: &Settings, workers: usize) -> Result<Option<Self>> {
        let (Some(url), timeout) = (&reward.http.url, reward.timeout) else { return Ok(None) };
        let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.context("reward.http.url is not a URL that starts with http:// or https://")?;
        let is_secret =
            |name: &str| ["token", "key", "secret", "password"].iter().any(|word| name.to_lowercase().contains(word));
        ensure!(
            url.username().is_empty()
                && url.password().is_none()
                && !url.query_pairs().any(|(name, _)| is_secret(&name)),
            "reward.http.url holds a credential, which would be saved with the run; put a bearer token in {TOKEN} \
             instead"
        );
        // A redirect could take the responses somewhere that the user did not name.
        let client =
            Client::builder().timeout(Duration::from_secs_f64(timeout)).redirect(redirect::Policy::none()).build()?;
        let (batch_size, retries, arguments) = (reward.http.batch_size, reward.http.retries, Arguments::new(settings));
        Ok(Some(Self { url, client, arguments, batch_size, retries, workers: workers.min(1024), timeout }))
    }

    pub fn score(&self, batch: &[&Episode], sheet: &Sheet) -> Result<()> {
        let requests: Vec<&[&Episode]> = batch.chunks(self.batch_size).collect();
        sheet.share_out(&mut vec![(); self.workers], requests.len(), |(), request| {
            let scores = self.post_with_retries(requests[request]);
            for at in 0..requests[request].len() {
                let scored = scores
                    .as_ref()
                    .map_err(|error| anyhow!("{error:#}"))
                    .and_then(|scores| Scored::from_json(&scores[at]));
                sheet.record(
                    request * self.batch_size + at,
                    scored.with_context(|| format!("the reward endpoint {} failed", self.url)),
                );
            }
        })?;
        // A retry that was cut short is no failure of the endpoint.
        interrupt::check()
    }

    fn post_with_retries(&self, members: &[&Episode]) -> Result<Vec<Value>> {
        let item = |episode: &&Episode| {
            let mut item = self.arguments.of(episode);
            item["prompt"] = json!(episode.example.row.prompt);
            item
        };
        let (body, mut tries) = (json!({"items": members.iter().map(item).collect::<Vec<_>>()}), 1);
        loop {
            match self.post(&body, members.len()) {
                Err(failure) if failure.may_pass && tries <= self.retries && interrupt::check().is_ok() => {
                    std::thread::sleep(Duration::from_millis(125 << tries.min(7)));
                }
                outcome => return outcome.map_err(|failure| anyhow!("{:#}, on try {tries}", failure.error)),
            }
            tries += 1;
        }
    }

    fn post(&self, body: &Value, count: usize) -> Result<Vec<Value>, Failure> {
        let passing = |error: Error| Failure { error, may_pass: true };
        let mut request = self.client.post(self.url.clone()).json(body);
        if let Ok(token) = std::env::var(TOKEN) {
            request = request.bearer_auth(token);
        }
        let response = request.send().map_err(|error| {
            passing(if error.is_timeout() {
                anyhow!("it timed out after {} s (reward.timeout)", self.timeout)
            } else {
                error.without_url().into()
            })
        })?;
        let (status, mut bytes) = (response.status(), Vec::new());
        response.take(MOST_BYTES).read_to_end(&mut bytes).context("its reply broke off").map_err(passing)?;
        let shown = || {
            let text = String::from_utf8_lossy(&bytes).into_owned();
            one_line(
                &std::env::var(TOKEN)
                    .ok()
                    .filter(|token| !token.is_empty())
                    .map_or(text.clone(), |token| text.replace(&token, "…")),
                200,
            )
        };
        if !status.is_success() {
            let may_pass = status.is_server_error()
                || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status);
            return Err(Failure { error: anyhow!("it answered {status}: {}", shown()), may_pass });
        }
        let reply: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let scores = reply.get("scores").unwrap_or(&reply).as_array().filter(|scores| scores.len() == count).cloned();
        scores.ok_or_else(|| Failure {
            error: anyhow!("its reply is not JSON with {count} finite `scores`: {}", shown()),
            may_pass: false,
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {} responses a request", self.url, self.batch_size)
    }
}
