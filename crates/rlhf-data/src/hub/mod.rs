//! The Hugging Face hub, through the cache that Python's tools use.

mod dataset;
mod model;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientSync, HFError, HFRepositorySync, RepoType};

pub(crate) use self::dataset::Dataset;
pub use self::model::ModelFiles;
use crate::sha256_of_file;

const TRIES: u32 = 3;

/// Told the bytes received and the bytes in all, as a file downloads.
pub type OnDownload = Arc<dyn Fn(u64, u64) + Send + Sync>;

struct Repository<T: RepoType> {
    name: String,
    /// "model" or "data set".
    noun: &'static str,
    /// How to name a local copy.
    setting: &'static str,
    remote: HFRepositorySync<T>,
    /// Fixed by the first file, so that all come from one snapshot.
    commit: Option<String>,
    /// Why only the cache is used, if so.
    offline: Option<String>,
}

/// Whether a name has the form `owner/name`, or `name`.
fn is_hub_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

fn is_unreachable(error: &HFError) -> bool {
    matches!(error, HFError::Request { .. } | HFError::RateLimited { .. })
        || matches!(error, HFError::Http { context } if !is_refusal(context.status.as_u16()))
}

/// hf-hub sorts these out for a download, but not for a listing.
fn is_refusal(status: u16) -> bool {
    [401, 403, 404].contains(&status)
}

impl<T: RepoType> Repository<T> {
    fn new(name: &str, kind: T, noun: &'static str, setting: &'static str) -> Result<Self> {
        let client: HFClientSync =
            HFClient::builder().retry_max_attempts(3).build_sync().context("cannot start the hub client")?;
        let (owner, repository) = hf_hub::split_id(name);
        // hf-hub does not read this variable itself.
        let offline =
            std::env::var("HF_HUB_OFFLINE").is_ok_and(|on| ["1", "true", "yes", "on"].contains(&&*on.to_lowercase()));
        let offline = offline.then(|| "HF_HUB_OFFLINE is set".to_owned());
        let remote = client.repository(kind, owner, repository);
        Ok(Self { name: name.into(), noun, setting, remote, commit: None, offline })
    }

    /// Runs `request`, and once more against the cache alone if the hub cannot be reached.
    fn or_from_cache<R>(&mut self, request: impl Fn(&Self) -> Result<R, HFError>) -> Result<R, HFError> {
        match request(self) {
            Err(error) if is_unreachable(&error) && self.offline.is_none() => {
                self.offline = Some(format!("the hub cannot be reached ({})", without_urls(&error)));
                request(self)
            }
            outcome => outcome,
        }
    }

    /// Tries again if a download breaks off or is not the file that was promised.
    fn fetch(&self, file: &str, on_download: Option<&OnDownload>) -> Result<PathBuf, HFError> {
        let mut tries = 1;
        loop {
            let watcher = Watcher { report: on_download.cloned(), size: Arc::default() };
            let size = watcher.size.clone();
            let request = self.remote.download_file().filename(file).maybe_revision(self.commit.clone());
            let outcome = request.local_files_only(self.offline.is_some()).progress(Progress::new(watcher)).send();
            let size = size.load(Ordering::Relaxed);
            match outcome.and_then(|path| if size > 0 { verified(path, size) } else { Ok(path) }) {
                // With no size the download never began, and the client has retried that itself.
                Err(_) if size > 0 && tries < TRIES => std::thread::sleep(Duration::from_millis(200 << tries)),
                outcome => return outcome,
            }
            tries += 1;
        }
    }

    fn fetch_if_present(&self, file: &str, on_download: Option<&OnDownload>) -> Result<Option<PathBuf>> {
        match self.fetch(file, on_download) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(self.explain(file, error)),
        }
    }

    fn not_cached(&self, file: &str) -> Error {
        let Self { name, noun, setting, .. } = self;
        anyhow!(
            "the {noun} {name} is not a local path, its {file} is not in the Hugging Face cache, and {}.\nRun once \
             with a network connection to download it, or name a local copy with {setting}.",
            self.offline.as_deref().unwrap_or("it cannot be downloaded"),
        )
    }

    fn explain(&self, file: &str, error: HFError) -> Error {
        let Self { name, noun, .. } = self;
        let unknown = format!("{name} is not a local path, and the hub does not know such a {noun}: it was not found");
        match error {
            _ if self.offline.is_some() => self.not_cached(file),
            HFError::RepoNotFound { .. } | HFError::EntryNotFound { .. } | HFError::RevisionNotFound { .. } => {
                anyhow!("{unknown}, or has no {file}; check the spelling")
            }
            HFError::AuthRequired { context } | HFError::Forbidden { context } | HFError::Http { context }
                if is_refusal(context.status.as_u16()) =>
            {
                match context.error_code.as_deref() {
                    Some("GatedRepo") => anyhow!(
                        "the {noun} {name} is gated; accept its terms on its hub page, and set HF_TOKEN to a token of \
                         that account"
                    ),
                    // The hub answers so for a private repository too.
                    Some("RepoNotFound") => anyhow!("{unknown}; check the spelling, or set HF_TOKEN if it is private"),
                    _ => anyhow!(
                        "{name} is not a local path, and the hub refused it ({}) without saying whether it is gated or \
                     unknown; check the spelling, and HF_TOKEN",
                        context.status
                    ),
                }
            }
            error => anyhow!(
                "cannot download {file} of {name}: {}; check the network and run the command again",
                without_urls(&error)
            ),
        }
    }
}

/// A URL may be signed, or hold a password.
fn without_urls(error: &HFError) -> String {
    error
        .to_string()
        .split(' ')
        .map(|word| if word.contains("://") { "the hub" } else { word })
        .collect::<Vec<_>>()
        .join(" ")
}

/// hf-hub caches whatever the server sends, be it an error page. Such a file is taken out again.
fn verified(path: PathBuf, size: u64) -> Result<PathBuf, HFError> {
    let blob = path.canonicalize()?;
    // A large file is cached under its SHA-256.
    let hash = blob.file_name().and_then(|name| name.to_str()).filter(|name| name.len() == 64);
    let has_hash = |blob: &Path| hash.is_none_or(|hash| sha256_of_file(blob).is_ok_and(|found| found == hash));
    if blob.metadata()?.len() == size && has_hash(&blob) {
        return Ok(path);
    }
    std::fs::remove_file(&blob)?;
    // It is gone already unless it was a link to the blob.
    let _ = std::fs::remove_file(&path);
    Err(HFError::Other("what arrived was incomplete or damaged".into()))
}

struct Watcher {
    report: Option<OnDownload>,
    /// As the hub states it; 0 for a file that was in the cache.
    size: Arc<AtomicU64>,
}

impl ProgressHandler for Watcher {
    fn on_progress(&self, event: &ProgressEvent) {
        let report = |done, total| self.report.iter().for_each(|report| report(done, total));
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                self.size.store(*total_bytes, Ordering::Relaxed)
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| report(file.bytes_completed, file.total_bytes));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                report(*bytes_completed, *total_bytes);
            }
            _ => {}
        }
    }
}
