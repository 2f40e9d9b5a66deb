//! Resolves a dataset on the hub. It is named `OWNER/NAME[@REVISION][:SUBSET][:SPLIT]`, or its files are named directly
//! as `hf://datasets/OWNER/NAME[@REVISION]/GLOB`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::RepoTypeDataset;
use rlhf_track::console;

use super::names::is_data_file;
use super::splits::{self, Split, format_list};
use super::{Repository, card, is_contained_path, is_hub_name, write_to_cache};

type DatasetRepository = Repository<RepoTypeDataset>;

pub(crate) struct HubDataset<'a> {
    repository: &'a str,
    revision: Option<&'a str>,
    /// The parts of the name after colons: a subset, a split, both or neither.
    selectors: Vec<&'a str>,
    glob: Option<&'a str>,
}

impl<'a> HubDataset<'a> {
    /// Parses a dataset's name. Returns `None` if it looks more like a local path that does not exist.
    pub fn named(name: &'a str) -> Option<Self> {
        let after_scheme = name.strip_prefix("hf://datasets/");
        let is_url = after_scheme.is_some();
        let name = after_scheme.unwrap_or(name);
        let (owner, after_owner) = name.split_once('/')?;
        let repository_end = owner.len() + 1 + after_owner.find(['@', ':', '/']).unwrap_or(after_owner.len());
        let (repository, mut rest) = name.split_at(repository_end);
        let mut revision = None;
        if let Some(after_at) = rest.strip_prefix('@') {
            let end = revision_length(after_at, is_url);
            revision = Some(&after_at[..end]);
            rest = &after_at[end..];
        }
        let (selectors, glob) = match rest.split_once('/') {
            Some((selectors, glob)) => (selectors, Some(glob)),
            None => (rest, None),
        };
        let looks_local = glob.is_some()
            || Path::new(owner).exists()
            || is_data_file(&format!("{repository}{}", revision.unwrap_or_default()));
        if !is_hub_name(repository) || (looks_local && !is_url) {
            return None;
        }
        Some(Self {
            repository,
            revision: revision.map(|revision| if revision == "~parquet" { "refs/convert/parquet" } else { revision }),
            selectors: selectors.split(':').skip(1).collect(),
            glob: glob.filter(|glob| !glob.is_empty()),
        })
    }

    /// Downloads the selected files, and returns each one's name on the hub and its path in the cache.
    pub fn fetch(&self, split: Split) -> Result<Vec<(String, PathBuf)>> {
        let mut hub = DatasetRepository::new(
            self.repository,
            self.revision,
            RepoTypeDataset,
            "dataset",
            "data.train_files=PATH",
        )?;
        let (all, is_complete) = pin_and_list_files(&mut hub)?;
        let title = hub.title();
        let chosen = match self.glob {
            Some(glob) => matching(&all, glob).with_context(|| format!("the dataset {title}"))?,
            None => {
                let cards = card::CARD_FILES.into_iter().filter(|file| all.iter().any(|path| path == file));
                let cards = cards.map(|file| Ok((file, hub.fetch(file, None)?))).collect::<Result<Vec<_>>>()?;
                subsets(&cards).and_then(|card| splits::choose(&all, &card, &self.selectors, split)).with_context(|| {
                    format!(
                        "cannot choose the files of {title}[:SUBSET][:SPLIT] (hf://datasets/{title}/GLOB names them)"
                    )
                })?
            }
        };
        if !is_complete && self.glob.is_none_or(|glob| chosen != [glob]) {
            check_shards(&hub, &chosen)?;
            console::warn(format!(
                "{title} may have files that are not in the cache, which has {} of those wanted; run once with a \
                 network connection to be sure",
                chosen.len()
            ));
        }
        let fetch = |file: &str| Ok((format!("hf://datasets/{title}/{file}"), hub.fetch(file, None)?));
        let files = chosen.into_iter().map(fetch).collect::<Result<_>>()?;
        hub.write_ref()?;
        Ok(files)
    }
}

/// Returns the length of the revision at the start of `text`. A colon ends it. In a URL a slash ends it too, so slashes
/// in it must be written as `%2F`, except in the hub's own `refs/convert/` and `refs/pr/` revisions.
fn revision_length(text: &str, is_url: bool) -> usize {
    let colon = text.find(':').unwrap_or(text.len());
    let own_slashes = if text.starts_with("refs/convert/") || text.starts_with("refs/pr/") { 2 } else { 0 };
    match text.match_indices('/').nth(own_slashes) {
        Some((slash, _)) if is_url => slash.min(colon),
        _ => colon,
    }
}

/// Pins the commit and lists the repository's files. Also returns whether the list is known to be complete.
///
/// The list is saved in the cache for offline use, because the cache may hold only some of the files.
fn pin_and_list_files(hub: &mut DatasetRepository) -> Result<(Vec<String>, bool)> {
    const FILE_LIST: &str = "list of files";
    let listed = hub.query(FILE_LIST, |hub| hub.list(&hub.revision, None))?;
    let names = || listed.iter().flatten().map(String::as_str);
    let small_file =
        [card::CARD_FILES[0], ".gitattributes"].into_iter().find(|small_file| names().any(|name| name == *small_file));
    hub.pin(small_file.or(names().next()).unwrap_or(FILE_LIST))?;
    let saved_list = hub.folder.join(".rlhf").join(format!("{}.json", hub.commit));
    if let Some(listed) = listed.filter(|_| hub.offline.is_none()) {
        // A complete cache may be read-only. Failing to save the list only causes a warning in a later offline run.
        let _ = write_to_cache(&saved_list, &serde_json::to_string(&listed)?);
        return Ok((listed, true));
    }
    if let Some(saved_list) =
        std::fs::read(saved_list).ok().and_then(|json| serde_json::from_slice::<Vec<String>>(&json).ok())
    {
        return Ok((saved_list.into_iter().filter(|path| is_contained_path(path)).collect(), true));
    }
    let snapshot = hub.snapshot();
    let mut cached = Vec::new();
    for path in glob::glob(&format!("{}/**/*", glob::Pattern::escape(&snapshot.to_string_lossy())))? {
        let path = path?;
        let within = path.strip_prefix(&snapshot).ok().filter(|_| path.is_file());
        if let Some(within) = within {
            cached.push(within.to_string_lossy().into_owned());
        }
    }
    if cached.iter().any(|path| is_data_file(path)) { Ok((cached, false)) } else { Err(hub.not_cached(FILE_LIST)) }
}

/// Reads the subsets from the card files. A later file overrides an earlier one.
fn subsets(cards: &[(&str, PathBuf)]) -> Result<Vec<card::Subset>> {
    let mut subsets = Vec::new();
    for (file, path) in cards {
        let read = || card::subsets(file, &String::from_utf8_lossy(&std::fs::read(path)?));
        subsets = read().with_context(|| format!("cannot read its {file}"))?.unwrap_or(subsets);
    }
    Ok(subsets)
}

/// Returns the data files that a glob matches, or that are inside a folder that it matches.
fn matching<'a>(all: &'a [String], glob: &str) -> Result<Vec<&'a str>> {
    let pattern = splits::pattern(glob.trim_end_matches('/'))?;
    let data = || all.iter().map(String::as_str).filter(|path| path.rsplit('/').next().is_some_and(is_data_file));
    let is_named = |path: &&str| pattern(path) || path.match_indices('/').any(|(end, _)| pattern(&path[..end]));
    let mut files: Vec<&str> = data().filter(is_named).collect();
    ensure!(!files.is_empty(), "none of its data files matches {glob}; they are {}", format_list(data()));
    alphanumeric_sort::sort_str_slice(&mut files);
    Ok(files)
}

/// Fails if the cache has fewer shards than their names, such as `train-00000-of-00003`, say that there are.
fn check_shards(hub: &DatasetRepository, cached: &[&str]) -> Result<()> {
    let mut counts: BTreeMap<(&str, usize), usize> = BTreeMap::new();
    for shard in cached.iter().filter_map(|path| splits::shard(path)) {
        *counts.entry(shard).or_default() += 1;
    }
    if let Some(((stem, whole), count)) = counts.into_iter().find(|((_, whole), count)| count < whole) {
        bail!(
            "the cache has only {count} of the {whole} shards of {stem} in {}, and {}; run once with a network \
             connection",
            hub.title(),
            hub.offline.as_deref().unwrap_or_default()
        );
    }
    Ok(())
}
