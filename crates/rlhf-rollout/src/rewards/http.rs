//! Posts JSON to a service that the user named, and tries again where that may help.

use std::fmt;
use std::io::Read;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Error, Result, anyhow, ensure};
use reqwest::blocking::Client;
use reqwest::header::HeaderMap;
use reqwest::{StatusCode, Url, redirect};
use rlhf_dist::interrupt;
use rlhf_track::console::one_line;
use serde_json::Value;

const MOST_BYTES: u64 = 64 << 20;
/// That a service may ask for.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(125);

pub struct Service {
    pub url: Url,
    client: Client,
    token: Option<String>,
    retries: usize,
    timeout: f64,
}

/// A reply with an error's status.
#[derive(Debug)]
pub struct Rejected {
    pub status: StatusCode,
    pub body: String,
    message: String,
}

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Rejected {}

struct Failure {
    error: Error,
    /// Before another try, at least; `None` if none would help.
    pause: Option<Duration>,
}

impl Service {
    /// `variable` holds any bearer token. That is no setting, since settings are saved with the run.
    pub fn new(url: &str, setting: &str, variable: &str, retries: usize, timeout: f64) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.with_context(|| format!("{setting} is not a URL that starts with http:// or https://"))?;
        let is_secret =
            |name: &str| ["token", "key", "secret", "password"].iter().any(|word| name.to_lowercase().contains(word));
        ensure!(
            url.username().is_empty()
                && url.password().is_none()
                && !url.query_pairs().any(|(name, _)| is_secret(&name)),
            "{setting} holds a credential, which would be saved with the run; put a bearer token in {variable} instead"
        );
        // A redirect could take the responses somewhere that the user did not name.
        let client =
            Client::builder().timeout(Duration::from_secs_f64(timeout)).redirect(redirect::Policy::none()).build()?;
        let token = std::env::var(variable).ok().filter(|token| !token.is_empty());
        Ok(Self { url, client, token, retries, timeout })
    }

    /// Gives the reply's text. One that `is_empty` is tried again, as a transient error is.
    pub fn post(&self, body: &Value, is_empty: fn(&str) -> bool) -> Result<String> {
        let mut tries = 1;
        loop {
            match self.try_once(body, is_empty) {
                Err(Failure { pause: Some(asked), .. }) if tries <= self.retries && interrupt::check().is_ok() => {
                    let ticks =
                        (1 << tries.min(7)).max(asked.min(LONGEST_PAUSE).div_duration_f64(TICK).ceil() as usize);
                    (0..ticks).take_while(|_| interrupt::check().is_ok()).for_each(|_| std::thread::sleep(TICK));
                }
                outcome => return outcome.map_err(|failure| failure.error.context(format!("on try {tries}"))),
            }
            tries += 1;
        }
    }

    /// A service's words, for a message or a note.
    pub fn without_token(&self, text: &str) -> String {
        self.token.as_ref().map_or(text.into(), |token| text.replace(token, "…"))
    }

    pub fn shown(&self, text: &str) -> String {
        one_line(&self.without_token(text), 200)
    }

    fn try_once(&self, body: &Value, is_empty: fn(&str) -> bool) -> Result<String, Failure> {
        let passing = |error: Error| Failure { error, pause: Some(Duration::ZERO) };
        let mut request = self.client.post(self.url.clone()).json(body);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let response = request.send().map_err(|error| {
            passing(if error.is_timeout() {
                anyhow!("it timed out after {} s (reward.timeout)", self.timeout)
            } else {
                error.without_url().into()
            })
        })?;
        let asked = retry_after(response.headers()).unwrap_or_default();
        let status = response.status();
        let mut bytes = Vec::new();
        response.take(MOST_BYTES).read_to_end(&mut bytes).context("its reply broke off").map_err(passing)?;
        let text = String::from_utf8_lossy(&bytes).into_owned();
        if status.is_success() && is_empty(&text) {
            return Err(Failure { error: anyhow!("its reply is empty: {}", self.shown(&text)), pause: Some(asked) });
        } else if status.is_success() {
            return Ok(text);
        }
        let may_pass =
            status.is_server_error() || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status);
        let message = format!("it answered {status}: {}", self.shown(&text));
        Err(Failure { error: Rejected { status, body: text, message }.into(), pause: may_pass.then_some(asked) })
    }
}

/// In seconds or as a date, or in milliseconds as OpenAI and Azure also give it.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let number = |name: &str, unit: f64| Duration::try_from_secs_f64(text(name)?.parse::<f64>().ok()? * unit).ok();
    let date = || httpdate::parse_http_date(text("retry-after")?).ok()?.duration_since(SystemTime::now()).ok();
    number("retry-after-ms", 1e-3).or_else(|| number("retry-after", 1.0)).or_else(date)
}
