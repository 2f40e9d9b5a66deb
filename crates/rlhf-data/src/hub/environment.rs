//! Reads the hub's environment variables as Python's `huggingface_hub` does. The hf-hub crate interprets them
//! differently.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hf_hub::{HFClient, HFClientSync};

pub const METADATA_TIMEOUT: &str = "HF_HUB_ETAG_TIMEOUT";
pub const DOWNLOAD_TIMEOUT: &str = "HF_HUB_DOWNLOAD_TIMEOUT";

pub struct HubEnvironment {
    pub cache: PathBuf,
    token: Option<String>,
    /// The name of the variable that turns on offline mode, if one does.
    pub offline: Option<&'static str>,
    /// How long the hub may take to answer a metadata request.
    pub metadata_timeout: Duration,
    /// How long a download may stall.
    pub download_timeout: Duration,
}

impl HubEnvironment {
    pub fn read() -> Result<Self> {
        let caches =
            path_variable(&["XDG_CACHE_HOME"]).unwrap_or_else(|| shellexpand::tilde("~/.cache").as_ref().into());
        let home = path_variable(&["HF_HOME"]).unwrap_or_else(|| caches.join("huggingface"));
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| first_set(&[name]).is_some());
        let offline = offline.filter(|name| is_true(name));
        let sends_token = offline.is_none() && !is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN");
        let token_file = path_variable(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home.join("token"));
        Ok(Self {
            cache: path_variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home.join("hub")),
            token: if sends_token { read_token(token_file)? } else { None },
            offline,
            metadata_timeout: timeout(METADATA_TIMEOUT)?,
            download_timeout: timeout(DOWNLOAD_TIMEOUT)?,
        })
    }

    /// Builds a client that fails when nothing arrives for `timeout`. It does not retry, which is left to the caller.
    pub fn client(&self, timeout: Duration) -> Result<HFClientSync> {
        let origin = first_set(&["HF_HUB_USER_AGENT_ORIGIN"]).map(|origin| format!("; origin/{origin}"));
        let agent = format!("rlhf/{}{}", env!("CARGO_PKG_VERSION"), origin.unwrap_or_default());
        let http = reqwest::Client::builder().user_agent(&agent).connect_timeout(timeout).read_timeout(timeout);
        let endpoint = first_set(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
        // Without a token, hf-hub would search for one by its own rules. A line break is not a valid header value, so
        // passing that makes it send none.
        let builder = HFClient::builder().token(self.token.as_deref().unwrap_or("\n")).user_agent(agent);
        let builder = builder.endpoint(endpoint).cache_dir(&self.cache).client(http.build()?).retry_max_attempts(0);
        builder.build_sync().context("cannot start the hub client; check that HF_ENDPOINT is a URL")
    }
}

/// Returns the value of the first of these variables that is set and not empty.
fn first_set(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_true(name: &str) -> bool {
    first_set(&[name]).is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

/// Like [`first_set`], with `~` and `$NAME` expanded.
fn path_variable(names: &[&str]) -> Option<PathBuf> {
    let path = shellexpand::tilde(&first_set(names)?).into_owned();
    Some(shellexpand::env_with_context_no_errors(&path, |name| std::env::var(name).ok()).as_ref().into())
}

/// Reads the access token from the environment, or else from `file`.
fn read_token(file: PathBuf) -> Result<Option<String>> {
    let clean =
        |token: String| Some(token.replace(['\r', '\n'], "").trim().to_owned()).filter(|token| !token.is_empty());
    let token = match first_set(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(clean) {
        Some(token) => Some(token),
        None => match std::fs::read_to_string(&file) {
            Err(error) if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) => None,
            text => clean(text.with_context(|| format!("cannot read {}; set HF_TOKEN", file.display()))?),
        },
    };
    ensure!(
        token.iter().flat_map(|token| token.chars()).all(|c| (' '..='~').contains(&c)),
        "the hub's token, in HF_TOKEN or {}, holds a character that no token has; copy it again",
        file.display()
    );
    Ok(token)
}

/// Reads a timeout in seconds. It is 10 seconds if the variable is unset or 0.
fn timeout(name: &str) -> Result<Duration> {
    let given = first_set(&[name]).unwrap_or_else(|| "0".into());
    let seconds = given.trim().parse().ok().filter(|seconds: &f64| *seconds >= 0.0);
    let seconds = seconds.with_context(|| format!("{name} is `{given}`; set it to a number of seconds"))?;
    // The cap of about 11 days is effectively unlimited, and does not overflow any timer.
    Ok(Duration::from_secs_f64(if seconds == 0.0 { 10.0 } else { seconds.min(1e6) }))
}
