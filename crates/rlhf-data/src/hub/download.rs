//! Downloads one file into the cache, with timeouts, and verifies it.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFError, HFRepositorySync, RepoType};

use super::errors::timed_out;
use super::{Attempt, OnDownload};
use crate::hash::sha256_of_file;

/// Downloads `file` at `commit`. hf-hub first requests the file's metadata with no timeout, so the download runs on a
/// thread that is abandoned if no answer arrives within `metadata_timeout`.
pub(super) fn download<T: RepoType>(
    remote: &Arc<HFRepositorySync<T>>,
    commit: &str,
    file: &str,
    metadata_timeout: Duration,
    on_download: Option<&OnDownload>,
) -> Attempt<PathBuf> {
    let size = Arc::new(AtomicU64::new(0));
    let progress = Progress::new(ProgressWatcher { on_download: on_download.cloned(), size: size.clone() });
    let remote = remote.clone();
    let commit = commit.to_owned();
    let file = file.to_owned();
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        drop(sender.send(remote.download_file().filename(file).revision(commit).progress(progress).send()));
    });
    let outcome = match receiver.recv_timeout(metadata_timeout) {
        Ok(outcome) => outcome,
        Err(_) if size.load(Ordering::Relaxed) == 0 => Err(timed_out()),
        Err(_) => receiver.recv().unwrap_or_else(|_| Err(HFError::Other("the download was interrupted".into()))),
    };
    let size = size.load(Ordering::Relaxed);
    if size == 0 {
        return Attempt { result: outcome, download_began: false };
    }
    Attempt { result: outcome.and_then(|path| verify_download(path, size)), download_began: true }
}

/// Checks a file's size and hash, and removes it from the cache if they are wrong. hf-hub caches whatever the server
/// sends, even an error page.
fn verify_download(path: PathBuf, size: u64) -> Result<PathBuf, HFError> {
    let blob = path.canonicalize()?;
    // A large file is cached under its SHA-256.
    let hash = blob.file_name().and_then(|name| name.to_str()).filter(|name| name.len() == 64);
    let has_hash = |blob: &Path| hash.is_none_or(|hash| sha256_of_file(blob).is_ok_and(|found| found == hash));
    if blob.metadata()?.len() == size && has_hash(&blob) {
        return Ok(path);
    }
    std::fs::remove_file(&blob)?;
    // If `path` was not a symlink, it was the blob and has just been removed.
    let _ = std::fs::remove_file(&path);
    Err(HFError::Other("what arrived was incomplete or damaged".into()))
}

struct ProgressWatcher {
    on_download: Option<OnDownload>,
    /// The file's size according to the hub. It stays 0 if the file was already cached.
    size: Arc<AtomicU64>,
}

impl ProgressHandler for ProgressWatcher {
    fn on_progress(&self, event: &ProgressEvent) {
        let report = |done, total| {
            if let Some(on_download) = &self.on_download {
                on_download(done, total);
            }
        };
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                self.size.store(*total_bytes, Ordering::Relaxed)
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                for file in files {
                    report(file.bytes_completed, file.total_bytes);
                }
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                report(*bytes_completed, *total_bytes);
            }
            _ => {}
        }
    }
}
