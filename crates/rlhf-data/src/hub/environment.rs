//! The hub's environment variables, with the meanings that `huggingface_hub` gives them. hf-hub's differ.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hf_hub::{HFClient, HFClientSync};

pub const ANSWER_TIMEOUT: &str = "HF_HUB_ETAG_TIMEOUT";
pub const DOWNLOAD_TIMEOUT: &str = "HF_HUB_DOWNLOAD_TIMEOUT";

pub struct Environment {
    pub cache: PathBuf,
    token: Option<String>,
    /// The variable that forbids the network, if one does.
    pub offline: Option<&'static str>,
    /// How long the hub may take to answer a question.
    pub answer_timeout: Duration,
    /// How long a download may stand still.
    pub download_timeout: Duration,
}

impl Environment {
    pub fn read() -> Result<Self> {
        let caches = path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| shellexpand::tilde("~/.cache").as_ref().into());
        let home = path(&["HF_HOME"]).unwrap_or_else(|| caches.join("huggingface"));
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| first(&[name]).is_some());
        let offline = offline.filter(|name| is_true(name));
        let sends_token = offline.is_none() && !is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN");
        let token_file = path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home.join("token"));
        Ok(Self {
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home.join("hub")),
            token: if sends_token { token(token_file)? } else { None },
            offline,
            answer_timeout: timeout(ANSWER_TIMEOUT)?,
            download_timeout: timeout(DOWNLOAD_TIMEOUT)?,
        })
    }

    /// One that gives up when nothing arrives for `timeout`, and leaves trying again to its caller.
    pub fn client(&self, timeout: Duration) -> Result<HFClientSync> {
        let origin = first(&["HF_HUB_USER_AGENT_ORIGIN"]).map(|origin| format!("; origin/{origin}"));
        let agent = format!("rlhf/{}{}", env!("CARGO_PKG_VERSION"), origin.unwrap_or_default());
        let http = reqwest::Client::builder().user_agent(&agent).connect_timeout(timeout).read_timeout(timeout);
        let endpoint = first(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
        // Given no token, hf-hub looks for one by its own rules. It does not send one that no header can hold.
        let builder = HFClient::builder().token(self.token.as_deref().unwrap_or("\n")).user_agent(agent);
        let builder = builder.endpoint(endpoint).cache_dir(&self.cache).client(http.build()?).retry_max_attempts(0);
        builder.build_sync().context("cannot start the hub client; check that HF_ENDPOINT is a URL")
    }
}

/// An empty one counts as unset.
fn first(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_true(name: &str) -> bool {
    first(&[name]).is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

/// With `~` and `$NAME` expanded.
fn path(names: &[&str]) -> Option<PathBuf> {
    let path = shellexpand::tilde(&first(names)?).into_owned();
    Some(shellexpand::env_with_context_no_errors(&path, |name| std::env::var(name).ok()).as_ref().into())
}

fn token(file: PathBuf) -> Result<Option<String>> {
    let clean =
        |token: String| Some(token.replace(['\r', '\n'], "").trim().to_owned()).filter(|token| !token.is_empty());
    let token = match first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(clean) {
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

/// 10 seconds if it is unset or 0.
fn timeout(name: &str) -> Result<Duration> {
    let given = first(&[name]).unwrap_or_else(|| "0".into());
    let seconds = given.trim().parse().ok().filter(|seconds: &f64| *seconds >= 0.0);
    let seconds = seconds.with_context(|| format!("{name} is `{given}`; set it to a number of seconds"))?;
    // Days are as good as for ever, and overflow no timer.
    Ok(Duration::from_secs_f64(if seconds == 0.0 { 10.0 } else { seconds.min(1e6) }))
}
