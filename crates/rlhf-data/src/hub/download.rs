//! One download into the cache: within its time limits, and checked.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFError, HFRepositorySync, RepoType};

use super::OnDownload;
use super::errors::timed_out;
use crate::sha256_of_file;

/// Also says whether it began. hf-hub first asks about the file, with no time limit, so it runs on a thread that is
/// left behind if the answer takes longer than `patience`.
pub fn download<T: RepoType>(
    remote: &Arc<HFRepositorySync<T>>,
    [commit, file]: [&str; 2],
    patience: Duration,
    report: Option<&OnDownload>,
) -> (Result<PathBuf, HFError>, bool) {
    let size = Arc::new(AtomicU64::new(0));
    let progress = Progress::new(Watcher { report: report.cloned(), size: size.clone() });
    let remote = remote.clone();
    let commit = commit.to_owned();
    let file = file.to_owned();
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        drop(sender.send(remote.download_file().filename(file).revision(commit).progress(progress).send()));
    });
    let outcome = match receiver.recv_timeout(patience) {
        Ok(outcome) => outcome,
        Err(_) if size.load(Ordering::Relaxed) == 0 => Err(timed_out()),
        Err(_) => receiver.recv().unwrap_or_else(|_| Err(HFError::Other("the download broke off".into()))),
    };
    let size = size.load(Ordering::Relaxed);
    (outcome.and_then(|path| if size > 0 { verified(path, size) } else { Ok(path) }), size > 0)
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
