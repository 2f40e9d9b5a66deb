//! Short names for data files, under which their rows' metrics go.

use std::collections::HashMap;
use std::path::Path;

/// For each file, its name without extensions or a shard's number, and as many of its folders as tell it from the
/// others. The shards of one split get the same.
pub fn file_labels(files: &[&str]) -> HashMap<String, String> {
    let all: Vec<Vec<String>> = files.iter().map(|file| candidates(file)).collect();
    let label = |own: &Vec<String>| {
        let is_distinct = |name: &&String| all.iter().all(|other| other == own || !other.contains(name));
        own.iter().find(is_distinct).or(own.last()).cloned().unwrap_or_default()
    };
    files.iter().map(ToString::to_string).zip(all.iter().map(label)).collect()
}

/// The shortest first, and then the same with their extensions.
fn candidates(file: &str) -> Vec<String> {
    let stem = Path::new(file.strip_suffix(".gz").unwrap_or(file)).with_extension("");
    let stem = stem.to_string_lossy();
    let extensions = file.strip_prefix(&*stem).unwrap_or_default();
    let stem = without_shard(&stem);
    let parts: Vec<&str> = stem.split('/').filter(|part| !part.is_empty()).collect();
    let ends = || (0..parts.len()).rev().map(|first| parts[first..].join("/"));
    ends().chain(ends().map(|end| end + extensions)).collect()
}

/// `test-00000-of-00002`, perhaps with a hash after it, as `test`.
fn without_shard(stem: &str) -> &str {
    let split =
        stem.rsplit_once("-of-").filter(|(_, after)| !after.contains('/')).and_then(|(it, _)| it.rsplit_once('-'));
    split.filter(|(_, number)| number.len() == 5 && number.parse::<u32>().is_ok()).map_or(stem, |(name, _)| name)
}
