//! A data set on the hub: `OWNER/NAME[:SUBSET][:SPLIT]`, or its files as `hf://datasets/OWNER/NAME/GLOB`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFError, RepoTypeDataset};

use super::{Repository, is_hub_name};
use crate::Split;
use crate::locate::{Located, extension, is_data_file, walk};

const VALIDATION: [&str; 5] = ["validation", "valid", "val", "dev", "test"];

pub(crate) struct Dataset<'a> {
    repository: String,
    /// A subset, a split, or both.
    words: Vec<&'a str>,
    glob: Option<&'a str>,
}

impl<'a> Dataset<'a> {
    /// `None` if the name is more likely a path that does not exist.
    pub fn named(name: &'a str) -> Option<Self> {
        let explicit = name.strip_prefix("hf://datasets/");
        let mut parts = explicit.unwrap_or(name).splitn(3, '/');
        let (owner, mut words, glob) = (parts.next()?, parts.next()?.split(':'), parts.next());
        let repository = format!("{owner}/{}", words.next()?);
        let is_path = glob.is_some() || Path::new(owner).exists() || is_data_file(&repository);
        (is_hub_name(&repository) && (explicit.is_some() || !is_path)).then(|| Self {
            repository,
            words: words.collect(),
            glob,
        })
    }

    pub fn fetch(&self, split: Split) -> Result<Vec<Located>> {
        let mut hub = Repository::new(&self.repository, RepoTypeDataset, "data set", "data.train_files=PATH")?;
        let all = hub.or_from_cache(list).map_err(|error| hub.explain("list of files", error))?;
        let is_data = |path: &&String| path.rsplit('/').next().is_some_and(is_data_file) && !path.contains("..");
        let all: Vec<&str> = all.iter().filter(is_data).map(String::as_str).collect();
        let mut chosen = self.choose(&all, split).with_context(|| {
            let more = if all.len() > 12 { ", …" } else { "" };
            format!(
                "the data set {}, whose data files are [{}{more}]",
                self.repository,
                all[..all.len().min(12)].join(", ")
            )
        })?;
        alphanumeric_sort::sort_str_slice(&mut chosen);

        let fetch = |file: &str| {
            let path = hub.fetch(file, None).map_err(|error| hub.explain(file, error))?;
            let snapshot = path.ancestors().nth(file.split('/').count()).and_then(Path::file_name);
            hub.commit = snapshot.map(|commit| commit.to_string_lossy().into());
            Ok(Located { name: format!("hf://datasets/{}/{file}", self.repository), path })
        };
        chosen.into_iter().map(fetch).collect()
    }

    fn choose<'f>(&self, all: &[&'f str], split: Split) -> Result<Vec<&'f str>> {
        let mut files = all.to_vec();
        if let Some(glob) = self.glob {
            let pattern = glob::Pattern::new(glob)?;
            files.retain(|file| pattern.matches(file) || Path::new(file).starts_with(glob));
            ensure!(!files.is_empty(), "none matches {glob}");
            return Ok(files);
        }
        for word in &self.words {
            files.retain(|file| has_word(file, word));
            ensure!(!files.is_empty(), "none is of the subset or split `{word}`");
        }
        // A word may name the files themselves, as a split does; one that names only their folder is a subset.
        let is_split = |word: &&str| {
            *word == "train"
                || VALIDATION.contains(word)
                || files.iter().all(|file| file.rsplit('/').next().is_some_and(|name| name.starts_with(word)))
        };
        if !self.words.iter().any(is_split) {
            let wanted: &[&str] = if split == Split::Train { &["train"] } else { &VALIDATION };
            let has = |word: &&&str| files.iter().any(|file| has_word(file, word));
            match wanted.iter().find(has) {
                Some(word) => files.retain(|file| has_word(file, word)),
                // Files with no split in their names are all for training.
                None => ensure!(
                    split == Split::Train && !files.is_empty() && VALIDATION.iter().find(has).is_none(),
                    "it has no {} split; name one, as in {}:SPLIT",
                    wanted[0],
                    self.repository
                ),
            }
        }
        if files.iter().any(|file| extension(file) == "parquet") {
            // The other formats hold the same rows.
            files.retain(|file| extension(file) == "parquet");
        }
        let folder = |file: &'f str| file.rsplit_once('/').map_or("", |(folder, _)| folder);
        let subsets: BTreeSet<&str> = files.iter().map(|file| folder(file)).collect();
        if subsets.len() > 1 {
            let usual = ["default", "main", "data"].into_iter().find(|name| subsets.contains(name));
            let usual =
                usual.with_context(|| format!("it has several subsets; name one, as in {}:SUBSET", self.repository))?;
            files.retain(|file| folder(file) == usual);
        }
        Ok(files)
    }
}

/// Whether `word` stands in a path with no letter on either side.
fn has_word(path: &str, word: &str) -> bool {
    let is_letter = |c: char| c.is_alphabetic();
    path.match_indices(word)
        .any(|(at, _)| !path[..at].ends_with(is_letter) && !path[at + word.len()..].starts_with(is_letter))
}

/// Every file's path within the repository. Offline, those that are in the cache.
fn list(hub: &Repository<RepoTypeDataset>) -> Result<Vec<String>, HFError> {
    if hub.offline.is_none() {
        let path = |entry| if let RepoTreeEntry::File { path, .. } = entry { Some(path) } else { None };
        return Ok(hub.remote.list_tree().recursive(true).send()?.into_iter().filter_map(path).collect());
    }
    let (snapshot, mut paths) = (hub.remote.snapshot_download().local_files_only(true).send()?, Vec::new());
    walk(&snapshot, &mut paths).map_err(|error| HFError::Other(error.to_string()))?;
    Ok(paths.iter().filter_map(|path| Some(path.strip_prefix(&snapshot).ok()?.to_string_lossy().into())).collect())
}
