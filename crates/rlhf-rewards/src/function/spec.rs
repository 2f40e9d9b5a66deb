//! Parses the entries of `reward.function.path`. Each is a file or a module, optionally followed by `#function`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rlhf_data::expand_home;

/// verl's prefix for an importable module.
const MODULE_PREFIX: &str = "pkg://";
/// verl's optional prefix for a file.
const FILE_PREFIX: &str = "file://";

/// Splits an entry into its file or module, and the name of its function if it has one.
pub fn split_function_spec(spec: &Path) -> (String, Option<String>) {
    let text = spec.to_string_lossy();
    match text.rsplit_once('#') {
        Some((path, name)) if !name.contains(['.', '/']) && !spec.exists() => (path.into(), Some(name.into())),
        _ => (text.into(), None),
    }
}

/// Checks that an entry's file exists, and makes its path absolute. An entry that names a module is returned unchanged.
pub fn locate_function(spec: &Path) -> Result<PathBuf> {
    let (path, name) = split_function_spec(spec);
    if path.starts_with(MODULE_PREFIX) {
        return Ok(spec.into());
    }
    let file = PathBuf::from(expand_home(path.strip_prefix(FILE_PREFIX).unwrap_or(&path)));
    ensure!(file.is_file(), "the reward function's file {path} does not exist; check reward.function.path");
    let mut located = std::path::absolute(file)?.into_os_string();
    if let Some(name) = name {
        located.push(format!("#{name}"));
    }
    Ok(located.into())
}
