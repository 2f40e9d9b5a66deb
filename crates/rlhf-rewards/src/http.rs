//! Posts JSON to a URL that the user configured, and retries transient errors.

use std::fmt;
use std::io::Read;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use reqwest::blocking::Client;
use reqwest::header::HeaderMap;
use reqwest::{StatusCode, Url, redirect};
use rlhf_dist::interrupt;
use rlhf_track::console::one_line;
use serde_json::Value;

/// Each concurrent request takes a thread.
pub const MAX_CONCURRENT_REQUESTS: usize = 1024;
const MAX_REPLY_BYTES: u64 = 64 << 20;
/// The longest wait that a `Retry-After` header can ask for.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// The unit of the exponential backoff. A wait checks for an interrupt after each unit.
const BACKOFF_TICK: Duration = Duration::from_millis(125);

pub struct JsonClient {
    pub url: Url,
    client: Client,
    bearer_token: Option<String>,
    retries: usize,
    timeout_seconds: f64,
}

/// A reply whose HTTP status is not a success.
#[derive(Debug)]
pub struct StatusError {
    pub status: StatusCode,
    pub body: String,
    message: String,
}

impl fmt::Display for StatusError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for StatusError {}

struct FailedAttempt {
    error: Error,
    /// The minimum wait before a retry, or `None` if the error is not transient.
    retry_after: Option<Duration>,
}

impl FailedAttempt {
    fn transient(error: Error) -> Self {
        Self { error, retry_after: Some(Duration::ZERO) }
    }
}

impl JsonClient {
    /// `setting` is the name of the URL's setting, for messages. The bearer token is read from the environment variable
    /// `token_variable`, and not from a setting, because settings are saved with the run.
    pub fn new(url: &str, setting: &str, token_variable: &str, retries: usize, timeout_seconds: f64) -> Result<Self> {
        let url = match Url::parse(url) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => url,
            _ => bail!("{setting} is not a URL that starts with http:// or https://"),
        };
        ensure!(
            !has_credential(&url),
            "{setting} holds a credential, which would be saved with the run; put a bearer token in {token_variable} \
             instead"
        );
        // Redirects are not followed, since they could send the responses to a host that the user did not name.
        let timeout = Duration::from_secs_f64(timeout_seconds);
        let client = Client::builder().timeout(timeout).redirect(redirect::Policy::none()).build()?;
        let bearer_token = std::env::var(token_variable).ok().filter(|token| !token.is_empty());
        Ok(Self { url, client, bearer_token, retries, timeout_seconds })
    }

    /// Returns the body of the reply. A body for which `is_empty` is true counts as a transient error.
    pub fn post(&self, body: &Value, is_empty: fn(&str) -> bool) -> Result<String> {
        let mut attempt = 1;
        loop {
            let failure = match self.post_once(body, is_empty) {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            match failure.retry_after {
                Some(wait) if attempt <= self.retries && interrupt::check().is_ok() => back_off(attempt, wait),
                _ => return Err(failure.error.context(format!("on try {attempt}"))),
            }
            attempt += 1;
        }
    }

    /// Removes the bearer token from text that the server sent.
    pub fn redact(&self, text: &str) -> String {
        match &self.bearer_token {
            Some(token) => text.replace(token, "…"),
            None => text.into(),
        }
    }

    /// Returns the start of text that the server sent, for an error message.
    pub fn excerpt(&self, text: &str) -> String {
        one_line(&self.redact(text), 200)
    }

    fn post_once(&self, body: &Value, is_empty: fn(&str) -> bool) -> Result<String, FailedAttempt> {
        let mut request = self.client.post(self.url.clone()).json(body);
        if let Some(token) = &self.bearer_token {
            request = request.bearer_auth(token);
        }
        let response = match request.send() {
            Ok(response) => response,
            Err(error) if error.is_timeout() => {
                let error = anyhow!("it timed out after {} s (reward.timeout)", self.timeout_seconds);
                return Err(FailedAttempt::transient(error));
            }
            Err(error) => return Err(FailedAttempt::transient(error.without_url().into())),
        };
        let wait = retry_after(response.headers()).unwrap_or_default();
        let status = response.status();
        let mut bytes = Vec::new();
        let read = response.take(MAX_REPLY_BYTES).read_to_end(&mut bytes);
        read.context("its reply is incomplete").map_err(FailedAttempt::transient)?;
        let reply = String::from_utf8_lossy(&bytes).into_owned();

        if !status.is_success() {
            let is_transient = status.is_server_error()
                || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT);
            let message = format!("it answered {status}: {}", self.excerpt(&reply));
            let error = StatusError { status, body: reply, message }.into();
            return Err(FailedAttempt { error, retry_after: is_transient.then_some(wait) });
        }
        if is_empty(&reply) {
            let error = anyhow!("its reply is empty: {}", self.excerpt(&reply));
            return Err(FailedAttempt { error, retry_after: Some(wait) });
        }
        Ok(reply)
    }
}

fn has_credential(url: &Url) -> bool {
    let is_secret = |name: &str| ["token", "key", "secret", "password"].iter().any(|word| name.contains(word));
    !url.username().is_empty()
        || url.password().is_some()
        || url.query_pairs().any(|(name, _)| is_secret(&name.to_lowercase()))
}

/// Waits after a failed attempt: twice as long each time up to 16 seconds, or longer if the server asked for that.
fn back_off(attempt: usize, retry_after: Duration) {
    let exponential_ticks: usize = 1 << attempt.min(7);
    let requested_ticks = retry_after.min(MAX_RETRY_AFTER).div_duration_f64(BACKOFF_TICK).ceil() as usize;
    for _ in 0..exponential_ticks.max(requested_ticks) {
        if interrupt::check().is_err() {
            return;
        }
        std::thread::sleep(BACKOFF_TICK);
    }
}

/// Reads `Retry-After`, in seconds or as a date. OpenAI and Azure also send `Retry-After-Ms`, which is preferred.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let duration = |name: &str, unit_seconds: f64| {
        let number: f64 = text(name)?.parse().ok()?;
        Duration::try_from_secs_f64(number * unit_seconds).ok()
    };
    if let Some(wait) = duration("retry-after-ms", 1e-3).or(duration("retry-after", 1.0)) {
        return Some(wait);
    }
    let date = httpdate::parse_http_date(text("retry-after")?).ok()?;
    date.duration_since(SystemTime::now()).ok()
}
