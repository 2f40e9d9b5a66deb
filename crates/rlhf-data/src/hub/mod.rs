//! The Hugging Face hub, through the cache that Python's tools use.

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

pub(crate) use self::dataset::Dataset;
use self::environment::Environment;
use self::errors::{cause, is_timeout, is_unreachable};
pub use self::model::ModelFiles;
pub use self::splits::Split;
pub(crate) use self::splits::local_split;

const TRIES: u32 = 3;
const MAIN: &str = "main";

/// Told the bytes received and the bytes in all, as a file downloads.
pub type OnDownload = Arc<dyn Fn(u64, u64) + Send + Sync>;

struct Repository<T: RepoType> {
    name: String,
    /// A branch, a tag or a commit.
    revision: String,
    /// "model" or "data set".
    noun: &'static str,
    /// How to name a local copy.
    setting: &'static str,
    /// Its own in the cache.
    folder: PathBuf,
    /// The same hub, with the time limit for answers and with that for downloads.
    questions: HFRepositorySync<T>,
    downloads: Arc<HFRepositorySync<T>>,
    patience: Duration,
    /// What the revision stands for, so that all files come from one snapshot. Empty until it is pinned.
    commit: String,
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

/// Whether a path stays within any folder that it is joined to.
fn is_inside(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

/// Tries again if the hub fails, or a download that began is not the file that was promised. A hub that has already
/// kept us waiting in silence is not asked again.
fn retrying<R>(request: impl Fn() -> (Result<R, HFError>, bool)) -> Result<R, HFError> {
    let mut tries = 1;
    loop {
        match request() {
            // Another process is downloading the same file.
            (Err(HFError::CacheLockTimeout { .. }), _) => continue,
            (Err(error), has_begun)
                if tries < TRIES && (has_begun || (is_unreachable(&error) && !is_timeout(&error))) =>
            {
                std::thread::sleep(Duration::from_millis(200 << tries));
            }
            (outcome, _) => return outcome,
        }
        tries += 1;
    }
}

impl<T: RepoType> Repository<T> {
    fn new(name: &str, revision: Option<&str>, kind: T, noun: &'static str, setting: &'static str) -> Result<Self> {
        let revision = revision.unwrap_or(MAIN).replace("%2F", "/").replace("%2f", "/");
        ensure!(is_inside(&revision), "`{revision}` is no revision of {name}; name a branch, a tag or a commit");
        let environment = Environment::read()?;
        let (owner, repository) = hf_hub::split_id(name);
        let remote = |timeout| environment.client(timeout).map(|client| client.repository(kind, owner, repository));
        Ok(Self {
            name: name.into(),
            revision,
            noun,
            setting,
            folder: environment.cache.join(format!("{}--{}", kind.plural(), name.replace('/', "--"))),
            questions: remote(environment.answer_timeout)?,
            downloads: remote(environment.download_timeout)?.into(),
            patience: environment.answer_timeout,
            commit: String::new(),
            offline: environment.offline.map(|variable| format!("{variable} is set")),
        })
    }

    /// With its revision, if one was named.
    fn title(&self) -> String {
        if self.revision == MAIN { self.name.clone() } else { format!("{}@{}", self.name, self.revision) }
    }

    /// `None` if only the cache is to be used, as it is from now on if the hub cannot be reached.
    fn ask<R>(&mut self, about: &str, question: impl Fn(&Self) -> Result<R, HFError>) -> Result<Option<R>> {
        match self.offline.is_none().then(|| retrying(|| (question(self), false))).transpose() {
            Err(error) if is_unreachable(&error) => {
                self.go_offline(&error);
                Ok(None)
            }
            answer => answer.map_err(|error| self.explain(about, error)),
        }
    }

    fn go_offline(&mut self, error: &HFError) {
        let why = format!("the hub cannot be reached ({})", cause(error));
        if self.folder.exists() {
            console::warn(format!("{why}, so {} is read from the cache", self.title()));
        }
        self.offline = Some(why);
    }

    /// The paths of the files in and below a folder.
    fn list(&self, revision: &str, folder: Option<&str>) -> Result<Vec<String>, HFError> {
        let entries =
            self.questions.list_tree().revision(revision).maybe_path_in_repo(folder).recursive(true).send()?;
        let path = |entry| if let RepoTreeEntry::File { path, .. } = entry { Some(path) } else { None };
        Ok(entries.into_iter().filter_map(path).filter(|path| is_inside(path)).collect())
    }

    /// Finds the revision's commit, by asking about a small file. hf-hub's download would keep to the commit in the
    /// cache for as long as that one file stays the same.
    fn pin(&mut self, file: &str) -> Result<()> {
        let is_commit = self.revision.len() == 40 && self.revision.chars().all(|c| c.is_ascii_hexdigit());
        let about = |hub: &Self| hub.questions.get_file_metadata().filepath(file).revision(&hub.revision).send();
        let commit =
            if is_commit { Some(self.revision.clone()) } else { self.ask(file, about)?.map(|about| about.commit_hash) };
        self.commit = match commit {
            Some(commit) => commit,
            None => std::fs::read_to_string(self.reference()).map_err(|_| self.not_cached(file))?.trim().into(),
        };
        ensure!(
            is_inside(&self.commit),
            "{}: its commit is `{}`; remove {}",
            self.title(),
            self.commit,
            self.folder.display()
        );
        Ok(())
    }

    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join(&self.revision)
    }

    /// Notes in the cache what the revision stands for, once that snapshot is of use.
    fn remember(&self) -> Result<()> {
        if self.revision == self.commit { Ok(()) } else { write_to_cache(&self.reference(), &self.commit) }
    }

    fn snapshot(&self) -> PathBuf {
        self.folder.join("snapshots").join(&self.commit)
    }

    fn fetch_if_present(&self, file: &str, report: Option<&OnDownload>) -> Result<Option<PathBuf>> {
        let cached = Some(self.snapshot().join(file)).filter(|path| path.exists());
        let is_absent = self.folder.join(".no_exist").join(&self.commit).join(file).exists();
        if cached.is_some() || is_absent || self.offline.is_some() {
            return Ok(cached);
        }
        match retrying(|| download::download(&self.downloads, [&self.commit, file], self.patience, report)) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(error) => Err(self.explain(file, error)),
        }
    }

    fn fetch(&self, file: &str, report: Option<&OnDownload>) -> Result<PathBuf> {
        let absent = || HFError::EntryNotFound { path: file.into(), repo_id: self.name.clone(), context: None };
        self.fetch_if_present(file, report)?.ok_or_else(|| self.explain(file, absent()))
    }
}

/// In one step, since other processes read it. A cache that already says so may be read-only.
fn write_to_cache(path: &Path, text: &str) -> Result<()> {
    if std::fs::read_to_string(path).is_ok_and(|present| present.trim() == text) {
        return Ok(());
    }
    let aside = path.with_added_extension(format!("{}.partial", std::process::id()));
    let write = || {
        path.parent().map(std::fs::create_dir_all).transpose()?;
        std::fs::write(&aside, text).and_then(|()| std::fs::rename(&aside, path))
    };
    write().with_context(|| format!("cannot write {}; set HF_HOME to a folder that can be written", path.display()))
}
