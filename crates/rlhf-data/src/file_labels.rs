//! Short labels for data files. Validation reports rows that have no data source under their file's label.

use std::collections::HashMap;
use std::path::Path;

/// Maps each file to its name without extensions or shard number, preceded by as many folders as make it unique. The
/// shards of one split get the same label.
pub fn file_labels(files: &[&str]) -> HashMap<String, String> {
    let all_candidates: Vec<Vec<String>> = files.iter().map(|file| candidate_labels(file)).collect();
    let mut labels = HashMap::new();
    for (file, candidates) in files.iter().zip(&all_candidates) {
        let is_unique =
            |name: &&String| all_candidates.iter().all(|other| other == candidates || !other.contains(name));
        let label = candidates.iter().find(is_unique).or(candidates.last());
        labels.insert(file.to_string(), label.cloned().unwrap_or_default());
    }
    labels
}

/// Lists a file's possible labels: each suffix of its path from shortest to longest, then the same with extensions.
fn candidate_labels(file: &str) -> Vec<String> {
    let stem = Path::new(file.strip_suffix(".gz").unwrap_or(file)).with_extension("");
    let stem = stem.to_string_lossy();
    let extensions = file.strip_prefix(&*stem).unwrap_or_default();
    let stem = without_shard(&stem);
    let parts: Vec<&str> = stem.split('/').filter(|part| !part.is_empty()).collect();
    let suffixes = || (0..parts.len()).rev().map(|first| parts[first..].join("/"));
    suffixes().chain(suffixes().map(|suffix| suffix + extensions)).collect()
}

/// Shortens `test-00000-of-00002`, which may be followed by a hash, to `test`.
fn without_shard(stem: &str) -> &str {
    if let Some((before, after)) = stem.rsplit_once("-of-")
        && !after.contains('/')
        && let Some((name, number)) = before.rsplit_once('-')
        && number.len() == 5
        && number.parse::<u32>().is_ok()
    {
        return name;
    }
    stem
}
