//! A data set on the hub: `OWNER/NAME[@REVISION][:SUBSET][:SPLIT]`, or its files as
//! `hf://datasets/OWNER/NAME[@REVISION]/GLOB`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::RepoTypeDataset;
use rlhf_track::console;

use super::names::is_data_file;
use super::splits::{self, Split, listed};
use super::{Repository, card, is_hub_name, is_inside, write_to_cache};

type Hub = Repository<RepoTypeDataset>;

pub(crate) struct Dataset<'a> {
    repository: &'a str,
    revision: Option<&'a str>,
    /// A subset, a split, or both.
    words: Vec<&'a str>,
    glob: Option<&'a str>,
}

impl<'a> Dataset<'a> {
    /// `None` if the name is more likely a path that does not exist.
    pub fn named(name: &'a str) -> Option<Self> {
        let explicit = name.strip_prefix("hf://datasets/");
        let whole = explicit.unwrap_or(name);
        let (owner, after) = whole.split_once('/')?;
        let (repository, mut rest) =
            whole.split_at(owner.len() + 1 + after.find(['@', ':', '/']).unwrap_or(after.len()));
        let mut revision = None;
        if let Some(named) = rest.strip_prefix('@') {
            // Before a glob, only the hub's own revisions can have slashes that are not spelt `%2F`.
            let is_special = ["refs/convert/", "refs/pr/"].iter().any(|start| named.starts_with(start));
            let slash = named.match_indices('/').nth(if is_special { 2 } else { 0 }).filter(|_| explicit.is_some());
            let end = slash.map(|(at, _)| at).into_iter().chain(named.find(':')).min().unwrap_or(named.len());
            (revision, rest) = (Some(&named[..end]), &named[end..]);
        }
        let (words, glob) = rest.split_once('/').map_or((rest, None), |(words, glob)| (words, Some(glob)));
        let is_path = glob.is_some()
            || Path::new(owner).exists()
            || is_data_file(&format!("{repository}{}", revision.unwrap_or_default()));
        (is_hub_name(repository) && (explicit.is_some() || !is_path)).then(|| Self {
            repository,
            revision: revision.map(|revision| if revision == "~parquet" { "refs/convert/parquet" } else { revision }),
            words: words.split(':').skip(1).collect(),
            glob: glob.filter(|glob| !glob.is_empty()),
        })
    }

    /// Each file's name on the hub, and its path in the cache.
    pub fn fetch(&self, split: Split) -> Result<Vec<(String, PathBuf)>> {
        let mut hub = Hub::new(self.repository, self.revision, RepoTypeDataset, "data set", "data.train_files=PATH")?;
        let (all, is_whole) = list(&mut hub)?;
        let title = hub.title();
        let chosen = match self.glob {
            Some(glob) => matching(&all, glob).with_context(|| format!("the data set {title}"))?,
            None => {
                let cards = card::FILES.into_iter().filter(|file| all.iter().any(|path| path == file));
                let cards = cards.map(|file| Ok((file, hub.fetch(file, None)?))).collect::<Result<Vec<_>>>()?;
                subsets(&cards).and_then(|card| splits::choose(&all, &card, &self.words, split)).with_context(|| {
                    format!(
                        "cannot choose the files of {title}[:SUBSET][:SPLIT] (hf://datasets/{title}/GLOB names them)"
                    )
                })?
            }
        };
        if !is_whole && self.glob.is_none_or(|glob| chosen != [glob]) {
            check_shards(&hub, &chosen)?;
            console::warn(format!(
                "{title} may have files that are not in the cache, which has {} of those wanted; run once with a \
                 network connection to be sure",
                chosen.len()
            ));
        }
        let fetch = |file: &str| Ok((format!("hf://datasets/{title}/{file}"), hub.fetch(file, None)?));
        let files = chosen.into_iter().map(fetch).collect::<Result<_>>()?;
        hub.remember().map(|()| files)
    }
}

/// Every file's path, and whether that is surely all. Pins the commit. The list is kept in the cache, which may hold
/// only some of the files.
fn list(hub: &mut Hub) -> Result<(Vec<String>, bool)> {
    const LIST: &str = "list of files";
    let listed = hub.ask(LIST, |hub| hub.list(&hub.revision, None))?;
    let names = || listed.iter().flatten().map(String::as_str);
    let small = [card::FILES[0], ".gitattributes"].into_iter().find(|small| names().any(|name| name == *small));
    hub.pin(small.or(names().next()).unwrap_or(LIST))?;
    let kept = hub.folder.join(".rlhf").join(format!("{}.json", hub.commit));
    if let Some(listed) = listed.filter(|_| hub.offline.is_none()) {
        // Without it there is only a warning more, and a cache that is whole may be read-only.
        let _ = write_to_cache(&kept, &serde_json::to_string(&listed)?);
        return Ok((listed, true));
    }
    if let Some(kept) = std::fs::read(kept).ok().and_then(|json| serde_json::from_slice::<Vec<String>>(&json).ok()) {
        return Ok((kept.into_iter().filter(|path| is_inside(path)).collect(), true));
    }
    let snapshot = hub.snapshot();
    let mut cached = Vec::new();
    for path in glob::glob(&format!("{}/**/*", glob::Pattern::escape(&snapshot.to_string_lossy())))? {
        let path = path?;
        let within = path.strip_prefix(&snapshot).ok().filter(|_| path.is_file());
        cached.extend(within.map(|path| path.to_string_lossy().into_owned()));
    }
    if cached.iter().any(|path| is_data_file(path)) { Ok((cached, false)) } else { Err(hub.not_cached(LIST)) }
}

fn subsets(cards: &[(&str, PathBuf)]) -> Result<Vec<card::Subset>> {
    let mut subsets = Vec::new();
    for (file, path) in cards {
        let read = || card::subsets(file, &String::from_utf8_lossy(&std::fs::read(path)?));
        subsets = read().with_context(|| format!("cannot read its {file}"))?.unwrap_or(subsets);
    }
    Ok(subsets)
}

/// The data files that a glob names, or that are in a folder which it names.
fn matching<'a>(all: &'a [String], glob: &str) -> Result<Vec<&'a str>> {
    let pattern = splits::pattern(glob.trim_end_matches('/'))?;
    let data = || all.iter().map(String::as_str).filter(|path| path.rsplit('/').next().is_some_and(is_data_file));
    let is_named = |path: &&str| pattern(path) || path.match_indices('/').any(|(end, _)| pattern(&path[..end]));
    let mut files: Vec<&str> = data().filter(is_named).collect();
    ensure!(!files.is_empty(), "none of its data files matches {glob}; they are {}", listed(data()));
    alphanumeric_sort::sort_str_slice(&mut files);
    Ok(files)
}

/// A shard's name says how many there are.
fn check_shards(hub: &Hub, cached: &[&str]) -> Result<()> {
    let mut counts: BTreeMap<(&str, usize), usize> = BTreeMap::new();
    cached.iter().filter_map(|path| splits::shard(path)).for_each(|shards| *counts.entry(shards).or_default() += 1);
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
