//! Downloads models and datasets from the Hugging Face hub, into the same cache that the Python libraries use.

mod card;
mod dataset;
mod download;
mod environment;
mod errors;
mod model;
pub(crate) mod names;
mod splits;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFError, HFRepositorySync, RepoType};
use rlhf_track::console;

pub(crate) use self::dataset::HubDataset;
use self::environment::HubEnvironment;
use self::errors::{cause, is_timeout, is_unreachable};
pub use self::model::ModelFiles;
pub use self::splits::Split;
pub(crate) use self::splits::local_split;

const MAX_TRIES: u32 = 3;
const MAIN: &str = "main";

/// A progress callback, which receives the bytes downloaded so far and the file's total size.
pub type OnDownload = Arc<dyn Fn(u64, u64) + Send + Sync>;

struct Repository<T: RepoType> {
    name: String,
    /// A branch, a tag or a commit hash.
    revision: String,
    /// What messages call the repository: "model" or "dataset".
    noun: &'static str,
    /// The setting that names a local copy, for error messages.
    setting: &'static str,
    /// The repository's folder in the cache.
    folder: PathBuf,
    /// The client for metadata requests. Downloads have their own, with a different timeout.
    metadata_client: HFRepositorySync<T>,
    download_client: Arc<HFRepositorySync<T>>,
    metadata_timeout: Duration,
    /// The commit that the revision resolved to, so that all files come from one snapshot. It is empty until `pin`.
    commit: String,
    /// The reason that only the cache is used, if that is the case.
    offline: Option<String>,
}

/// Returns whether a name has the form `owner/name` or `name`.
fn is_hub_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

/// Returns whether a path is relative and cannot escape a folder that it is joined to.
fn is_contained_path(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

/// The result of one try at a request.
struct Attempt<R> {
    result: Result<R, HFError>,
    /// Whether the hub started to send a file.
    download_began: bool,
}

impl<R> Attempt<R> {
    fn of_metadata(result: Result<R, HFError>) -> Self {
        Self { result, download_began: false }
    }
}

/// Retries a request after a transient error, or after a download that began and then failed. A request that timed out
/// with no answer is not retried.
fn with_retries<R>(request: impl Fn() -> Attempt<R>) -> Result<R, HFError> {
    let mut tries = 1;
    loop {
        let Attempt { result, download_began } = request();
        let Err(error) = &result else { return result };
        if matches!(error, HFError::CacheLockTimeout { .. }) {
            // Another process is downloading the same file.
            continue;
        }
        let is_transient = download_began || (is_unreachable(error) && !is_timeout(error));
        if !is_transient || tries >= MAX_TRIES {
            return result;
        }
        std::thread::sleep(Duration::from_millis(200 << tries));
        tries += 1;
    }
}

impl<T: RepoType> Repository<T> {
    fn new(name: &str, revision: Option<&str>, kind: T, noun: &'static str, setting: &'static str) -> Result<Self> {
        let revision = revision.unwrap_or(MAIN).replace("%2F", "/").replace("%2f", "/");
        ensure!(
            is_contained_path(&revision),
            "`{revision}` is not a valid revision of {name}; name a branch, a tag or a commit"
        );
        let environment = HubEnvironment::read()?;
        let (owner, repository) = hf_hub::split_id(name);
        let remote = |timeout| environment.client(timeout).map(|client| client.repository(kind, owner, repository));
        Ok(Self {
            name: name.into(),
            revision,
            noun,
            setting,
            folder: environment.cache.join(format!("{}--{}", kind.plural(), name.replace('/', "--"))),
            metadata_client: remote(environment.metadata_timeout)?,
            download_client: remote(environment.download_timeout)?.into(),
            metadata_timeout: environment.metadata_timeout,
            commit: String::new(),
            offline: environment.offline.map(|variable| format!("{variable} is set")),
        })
    }

    /// Returns the repository's name for messages, with its revision if that is not `main`.
    fn title(&self) -> String {
        if self.revision == MAIN { self.name.clone() } else { format!("{}@{}", self.name, self.revision) }
    }

    /// Makes a metadata request about `subject`. Returns `None` when offline. If the hub cannot be reached, the
    /// repository goes offline from then on.
    fn query<R>(&mut self, subject: &str, request: impl Fn(&Self) -> Result<R, HFError>) -> Result<Option<R>> {
        if self.offline.is_some() {
            return Ok(None);
        }
        match with_retries(|| Attempt::of_metadata(request(self))) {
            Ok(answer) => Ok(Some(answer)),
            Err(error) if is_unreachable(&error) => {
                self.go_offline(&error);
                Ok(None)
            }
            Err(error) => Err(self.explain(subject, error)),
        }
    }

    fn go_offline(&mut self, error: &HFError) {
        let why = format!("the hub cannot be reached ({})", cause(error));
        if self.folder.exists() {
            console::warn(format!("{why}, so {} is read from the cache", self.title()));
        }
        self.offline = Some(why);
    }

    /// Lists the files in and below a folder of the repository.
    fn list(&self, revision: &str, folder: Option<&str>) -> Result<Vec<String>, HFError> {
        let entries =
            self.metadata_client.list_tree().revision(revision).maybe_path_in_repo(folder).recursive(true).send()?;
        let path = |entry| if let RepoTreeEntry::File { path, .. } = entry { Some(path) } else { None };
        Ok(entries.into_iter().filter_map(path).filter(|path| is_contained_path(path)).collect())
    }

    /// Resolves the revision to a commit, by requesting the metadata of a small file. A download through hf-hub would
    /// not do, because it keeps the cached commit as long as that one file is unchanged.
    fn pin(&mut self, file: &str) -> Result<()> {
        let is_commit = self.revision.len() == 40 && self.revision.chars().all(|c| c.is_ascii_hexdigit());
        let metadata =
            |hub: &Self| hub.metadata_client.get_file_metadata().filepath(file).revision(&hub.revision).send();
        let commit = if is_commit {
            Some(self.revision.clone())
        } else {
            self.query(file, metadata)?.map(|metadata| metadata.commit_hash)
        };
        self.commit = match commit {
            Some(commit) => commit,
            None => std::fs::read_to_string(self.ref_path()).map_err(|_| self.not_cached(file))?.trim().into(),
        };
        ensure!(
            is_contained_path(&self.commit),
            "{}: its commit is `{}`; remove {}",
            self.title(),
            self.commit,
            self.folder.display()
        );
        Ok(())
    }

    fn ref_path(&self) -> PathBuf {
        self.folder.join("refs").join(&self.revision)
    }

    /// Records the revision's commit in the cache. Call this only once the snapshot is usable.
    fn write_ref(&self) -> Result<()> {
        if self.revision == self.commit { Ok(()) } else { write_to_cache(&self.ref_path(), &self.commit) }
    }

    fn snapshot(&self) -> PathBuf {
        self.folder.join("snapshots").join(&self.commit)
    }

    /// Returns a file's path in the cache, downloading it if necessary. Returns `None` if the repository has no such
    /// file, or if it is offline and the file is not cached.
    fn fetch_if_present(&self, file: &str, on_download: Option<&OnDownload>) -> Result<Option<PathBuf>> {
        let cached = Some(self.snapshot().join(file)).filter(|path| path.exists());
        let is_absent = self.folder.join(".no_exist").join(&self.commit).join(file).exists();
        if cached.is_some() || is_absent || self.offline.is_some() {
            return Ok(cached);
        }
        match with_retries(|| {
            download::download(&self.download_client, &self.commit, file, self.metadata_timeout, on_download)
        }) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(error) => Err(self.explain(file, error)),
        }
    }

    fn fetch(&self, file: &str, on_download: Option<&OnDownload>) -> Result<PathBuf> {
        let absent = || HFError::EntryNotFound { path: file.into(), repo_id: self.name.clone(), context: None };
        self.fetch_if_present(file, on_download)?.ok_or_else(|| self.explain(file, absent()))
    }
}

/// Writes a file atomically, because other processes may read it. If it already holds `text`, nothing is written, so a
/// read-only cache works.
fn write_to_cache(path: &Path, text: &str) -> Result<()> {
    if std::fs::read_to_string(path).is_ok_and(|present| present.trim() == text) {
        return Ok(());
    }
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    let write = || {
        if let Some(parent) = path.parent() {
            std::fs::create_dir_all(parent)?;
        }
        std::fs::write(&partial, text)?;
        std::fs::rename(&partial, path)
    };
    write().with_context(|| format!("cannot write {}; set HF_HOME to a folder that can be written", path.display()))
}
