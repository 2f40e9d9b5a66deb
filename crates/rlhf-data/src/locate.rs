//! Resolves a name to data files. The name may be a file, a folder, a glob or a dataset on the hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub use crate::hub::Split;
use crate::hub::names::{EXTENSIONS, is_data_file, is_hidden};
use crate::hub::{HubDataset, local_split};

/// A data file's path, and the name that messages use for it.
pub(crate) struct LocatedFile {
    pub name: String,
    pub path: PathBuf,
}

fn is_glob(name: &str) -> bool {
    name.contains(['*', '?', '['])
}

/// Expands a leading `~`, which shells leave unexpanded in `KEY=~/PATH`.
pub fn expand_home(name: &str) -> String {
    shellexpand::tilde(name).into()
}

/// Makes a local path or glob absolute. A hub name or a built-in task is returned unchanged.
pub fn absolute_name(name: &str) -> Result<String> {
    let name = shellexpand::tilde(name);
    let is_local = Path::new(&*name).exists() || (is_glob(&name) && !name.contains("://"));
    Ok(if is_local {
        std::path::absolute(&*name)?.components().collect::<PathBuf>().to_string_lossy().into()
    } else {
        name.into()
    })
}

/// Returns the files that `name` refers to, in natural order (2 before 10). If `split` is `None`, a folder yields all
/// of its data files.
pub(crate) fn locate(name: &str, split: Option<Split>) -> Result<Vec<LocatedFile>> {
    let expanded = shellexpand::tilde(name);
    let path = Path::new(&*expanded);
    let mut paths = Vec::new();
    if path.is_dir() {
        walk(path, &mut paths)?;
        ensure!(!paths.is_empty(), "the folder {name} has no data files; they end in .{}", EXTENSIONS.join(", ."));
        if let Some(split) = split {
            keep_split(path, &mut paths, split).with_context(|| format!("cannot read the folder {name}"))?;
        }
    } else if path.exists() {
        paths.push(path.into());
    } else if let Some(dataset) = HubDataset::named(name) {
        let files = dataset.fetch(split.unwrap_or(Split::Train))?;
        return Ok(files.into_iter().map(|(name, path)| LocatedFile { name, path }).collect());
    } else if is_glob(name) {
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        for found in glob::glob_with(&expanded, options).with_context(|| format!("{name} is not a valid glob"))? {
            // `data/*` matches only data files, but `data/*.txt` matches any file with that extension.
            visit(found?, !name.ends_with('*'), &mut paths)?;
        }
        ensure!(!paths.is_empty(), "no data files match {name}");
    } else {
        bail!("cannot open the data file {name}: it does not exist; check the path");
    }
    let mut files: Vec<LocatedFile> =
        paths.into_iter().map(|path| LocatedFile { name: path.to_string_lossy().into(), path }).collect();
    files.sort_by(|a, b| alphanumeric_sort::compare_str(&a.name, &b.name));
    // `**` matches a file twice: directly, and through its folder.
    files.dedup_by(|a, b| a.path == b.path);
    Ok(files)
}

/// Keeps only the files of one split, because a local copy of a dataset has its test files beside its training files.
fn keep_split(folder: &Path, paths: &mut Vec<PathBuf>, split: Split) -> Result<()> {
    let names: Vec<&str> = paths.iter().filter_map(|path| path.strip_prefix(folder).ok()?.to_str()).collect();
    if let Some(kept) = local_split(&names, split)? {
        *paths = kept.into_iter().map(|name| folder.join(name)).collect();
    }
    Ok(())
}

/// Adds the data files in and below `folder` to `paths`.
fn walk(folder: &Path, paths: &mut Vec<PathBuf>) -> Result<()> {
    let failure = || format!("cannot list the folder {}", folder.display());
    let real = folder.canonicalize().with_context(failure)?;
    let is_loop = folder.is_symlink()
        && folder.parent().is_some_and(|up| up.canonicalize().is_ok_and(|up| up.starts_with(&real)));
    ensure!(!is_loop, "{} links to a folder that holds it; remove the link, or name the files", folder.display());
    for entry in std::fs::read_dir(folder).with_context(failure)? {
        visit(entry.with_context(failure)?.path(), false, paths)?;
    }
    Ok(())
}

/// Adds a file to `paths` if it is wanted, or walks a folder that is not hidden.
fn visit(path: PathBuf, any_extension: bool, paths: &mut Vec<PathBuf>) -> Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if path.is_dir() {
        return if is_hidden(&name) { Ok(()) } else { walk(&path, paths) };
    }
    if any_extension || is_data_file(&name) {
        paths.push(path);
    }
    Ok(())
}
