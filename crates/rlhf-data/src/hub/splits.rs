//! Assigns a dataset's files to splits as the `datasets` library does: by its card, or else by the files' names.

use anyhow::{Context, Result, bail, ensure};
use glob::{MatchOptions, Pattern};
use rlhf_track::console;

use super::card::Subset;

/// The split to read from a dataset if its name does not specify one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Split {
    Train,
    Validation,
}

/// Each standard split, with the words in a path that indicate it.
const SPLIT_KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
/// The splits that can be used for validation, in order of preference.
const VALIDATION_SPLITS: [&str; 8] = ["validation", "valid", "val", "dev", "test", "testing", "eval", "evaluation"];
/// Each extension and its reader. If two are equally common, the later one wins. Formats that rlhf cannot read are
/// listed too, so that they cause an error instead of being skipped.
const FORMATS: [(&str, &str); 9] = [
    ("zip", "zip"),
    ("ndjson", "json"),
    ("tsv", "csv"),
    ("csv", "csv"),
    ("json", "json"),
    ("jsonl", "json"),
    ("arrow", "arrow"),
    ("pq", "parquet"),
    ("parquet", "parquet"),
];
const NOT_DATA: [&str; 4] = ["config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"];

/// A file's path within the repository, and its path within its subset.
type SubsetFile<'a> = (&'a str, String);
/// Each split's name and files.
type Splits<'a> = Vec<(String, Vec<&'a str>)>;

/// Selects the files to read from a repository's `paths`. `selectors` name a subset, a split, both or neither.
pub fn choose<'a>(paths: &'a [String], card: &[Subset], selectors: &[&str], wanted: Split) -> Result<Vec<&'a str>> {
    let mut paths: Vec<&str> = paths.iter().map(String::as_str).filter(|path| format_index(path).is_some()).collect();
    alphanumeric_sort::sort_str_slice(&mut paths);
    ensure!(!paths.is_empty(), "it has no Parquet, JSON or CSV files, and loading scripts are not run");
    ensure!(selectors.len() <= 2, "only a subset and a split may follow its name");
    let SubsetSplits { splits, requested, is_inferred } = if card.is_empty() {
        splits_without_card(&paths, selectors)?
    } else {
        splits_from_card(&paths, card, selectors)?
    };

    let names = format_list(splits.iter().map(|(name, _)| name));
    let find = |name: &str| splits.iter().find(|(known, _)| known == name).cloned();
    let (name, files) = match (requested, wanted) {
        (Some(word), _) => split_named(&splits, &word)
            .with_context(|| format!("it has no subset or split `{word}`; its splits are {names}"))?,
        (None, Split::Train) => find("train").with_context(|| format!("it has no train split; name one of {names}"))?,
        (None, Split::Validation) => VALIDATION_SPLITS
            .into_iter()
            .find_map(find)
            .with_context(|| format!("it has no validation split; name one of {names}"))?,
    };
    ensure!(!files.is_empty(), "no data file matches what its card says of the split `{name}`");
    for (other, other_files) in splits.iter().filter(|(other, _)| is_inferred && *other != name) {
        if let Some(file) = files.iter().find(|file| other_files.contains(file)) {
            bail!(
                "by its name, {file} is of both `{name}` and `{other}`; the files of `{name}` are {}",
                format_list(&files)
            );
        }
    }
    Ok(keep_most_common_format(files))
}

/// Selects one split's files from a local folder, by the same rules as on the hub. Returns `None` if the files' names
/// indicate fewer than two splits.
pub fn local_split<'a>(paths: &[&'a str], wanted: Split) -> Result<Option<Vec<&'a str>>> {
    let splits = splits_from_names(&files_within(paths, ""));
    if splits.len() < 2 {
        return Ok(None);
    }
    let names: &[&str] = if wanted == Split::Train { &["train"] } else { &VALIDATION_SPLITS };
    let found = names.iter().find_map(|wanted| splits.iter().find(|(name, _)| name == wanted));
    let (name, files) = found.with_context(|| {
        let known = format_list(splits.iter().map(|(name, _)| name));
        format!("by their names, its files are of the splits {known}, and none is `{}`; name the files", names[0])
    })?;
    let is_also_other =
        |file: &&&str| splits.iter().any(|(other, other_files)| other != name && other_files.contains(file));
    if let Some(file) = files.iter().find(is_also_other) {
        bail!("by its name, {file} is of `{name}` and of another split too; name the files");
    }
    console::note(format!("Of the folder's splits, `{name}` is read: {}", format_list(files)));
    Ok(Some(files.clone()))
}

/// The splits of the selected subset.
struct SubsetSplits<'a> {
    splits: Splits<'a>,
    /// The split that the user named, if any.
    requested: Option<String>,
    /// Whether the splits were inferred from the files' names.
    is_inferred: bool,
}

fn splits_from_card<'a>(paths: &[&'a str], card: &[Subset], selectors: &[&str]) -> Result<SubsetSplits<'a>> {
    let names = format_list(card.iter().map(|subset| &subset.name));
    let defaults: Vec<&Subset> = card.iter().filter(|subset| subset.is_default || card.len() == 1).collect();
    let named = selectors.first().and_then(|word| card.iter().find(|subset| subset.name == *word));
    let (subset, split) = match (named, selectors, &defaults[..]) {
        (Some(subset), ..) => (subset, selectors.get(1)),
        (None, [] | [_], [default]) => (*default, selectors.first()),
        (None, [], _) => bail!("it has several subsets; name one of {names}"),
        (None, [word, ..], _) => bail!("it has no subset `{word}`; name one of {names}, and then any split"),
    };
    let files = files_within(paths, &subset.folder());
    let globs = subset.globs()?;
    let is_inferred = globs.is_none();
    let splits = match globs {
        Some(globs) => {
            globs.into_iter().map(|(name, globs)| Ok((name, matching(&files, &globs)?))).collect::<Result<_>>()?
        }
        None => splits_from_names(&files),
    };
    if let Some(word) = split.filter(|word| named.is_none() && split_named(&splits, word).is_none()) {
        let splits = format_list(splits.iter().map(|(name, _)| name));
        bail!("it has no subset or split `{word}`; its subsets are {names}, and the default's splits {splits}");
    }
    Ok(SubsetSplits { splits, requested: split.map(ToString::to_string), is_inferred })
}

/// Finds the splits of a dataset that has no card. `datasets` sees only one subset then. Here, a selector that is not a
/// split selects the folder or file with that name.
fn splits_without_card<'a>(paths: &[&'a str], selectors: &[&str]) -> Result<SubsetSplits<'a>> {
    let mut files = files_within(paths, "");
    for (at, &word) in selectors.iter().enumerate() {
        let splits = splits_from_names(&files);
        let is_last = at + 1 == selectors.len();
        if is_last && split_named(&splits, word).is_some() {
            return Ok(SubsetSplits { splits, requested: Some(word.into()), is_inferred: true });
        }
        let part: Vec<SubsetFile> =
            files.iter().filter_map(|(path, name)| Some((*path, in_subset(name, word)?))).collect();
        ensure!(
            !part.is_empty() || word == "default",
            "it has no subset or split `{word}`; its splits are {}, and its files {}",
            format_list(splits.iter().map(|(name, _)| name)),
            format_list(files.iter().map(|(path, _)| path))
        );
        let is_whole = |(_, name): &SubsetFile| stem(name) == word && !folders(name).any(has_any_keyword);
        if is_last && !part.is_empty() && part.iter().all(is_whole) {
            let splits = vec![(word.into(), part.iter().map(|(path, _)| *path).collect())];
            return Ok(SubsetSplits { splits, requested: Some(word.into()), is_inferred: false });
        }
        if !part.is_empty() {
            files = part;
        }
    }
    Ok(SubsetSplits { splits: splits_from_names(&files), requested: None, is_inferred: true })
}

/// Returns a file's path within `subset`, or `None` if it is not part of it. A folder named `subset` is removed from
/// the path. A file that is named after the subset, with or without a split, keeps its path.
fn in_subset(path: &str, subset: &str) -> Option<String> {
    if let Some(at) = folders(path).position(|folder| folder == subset) {
        let mut parts: Vec<&str> = path.split('/').collect();
        parts.remove(at);
        return Some(parts.join("/"));
    }
    let stem = stem(path);
    let separators = ['-', '_', '.', ' '];
    let after = stem.strip_prefix(subset).and_then(|rest| rest.strip_prefix(separators));
    let rest = after.or(stem.strip_suffix(subset).and_then(|rest| rest.strip_suffix(separators)));
    let is_split = |rest: &str| SPLIT_KEYWORDS.iter().any(|(_, keywords)| keywords.contains(&rest));
    (stem == subset || rest.is_some_and(is_split)).then(|| path.into())
}

/// Finds a split by its name or by a keyword. A keyword such as `dev` selects only the split's files that contain it.
fn split_named<'a>(splits: &Splits<'a>, word: &str) -> Option<(String, Vec<&'a str>)> {
    let by_keyword = || {
        let (split, _) = SPLIT_KEYWORDS.iter().find(|(_, keywords)| keywords.contains(&word))?;
        let (name, mut files) = splits.iter().find(|(name, _)| name == split)?.clone();
        files.retain(|file| file.split('/').any(|part| has_keyword(part, word)));
        (!files.is_empty()).then_some((name, files))
    };
    splits.iter().find(|(name, _)| name == word).cloned().or_else(by_keyword)
}

fn files_within<'a>(paths: &[&'a str], folder: &str) -> Vec<SubsetFile<'a>> {
    paths.iter().filter_map(|path| Some((*path, path.strip_prefix(folder)?.into()))).collect()
}

/// Infers splits from paths. The first rule that matches any file is used: shards in `data/`, then keywords in folder
/// names, then keywords in file names. If none matches, all files are for training.
fn splits_from_names<'a>(files: &[SubsetFile<'a>]) -> Splits<'a> {
    let files: Vec<&SubsetFile> = files.iter().filter(|(_, name)| !is_skipped(name, "")).collect();
    let files_where = |test: &dyn Fn(&str) -> bool| -> Vec<&'a str> {
        files.iter().filter(|(_, name)| test(name)).map(|(path, _)| *path).collect()
    };
    let splits_by_keyword = |has: &dyn Fn(&str, &str) -> bool| {
        let mut splits = Splits::new();
        for (split, keywords) in SPLIT_KEYWORDS {
            let found = files_where(&|path| keywords.iter().any(|keyword| has(path, keyword)));
            if !found.is_empty() {
                splits.push((split.into(), found));
            }
        }
        splits
    };

    let mut splits = Splits::new();
    for split in files.iter().filter_map(|(_, name)| split_of_shard(name)) {
        if splits.iter().all(|(known, _)| known != split) {
            splits.push((split.into(), files_where(&|name| split_of_shard(name) == Some(split))));
        }
    }
    if splits.is_empty() {
        splits = splits_by_keyword(&|path, keyword| folders(path).any(|folder| has_keyword(folder, keyword)));
    }
    if splits.is_empty() {
        splits = splits_by_keyword(&|path, keyword| has_keyword(file_name(path), keyword));
    }
    if splits.is_empty() && !files.is_empty() {
        splits.push(("train".into(), files_where(&|_| true)));
    }
    splits
}

/// Returns the split of a path of the form `data/SPLIT-00000-of-00003.parquet`.
fn split_of_shard(path: &str) -> Option<&str> {
    let name = path.strip_prefix("data/").filter(|name| !name.contains('/'))?;
    let (split, _) = shard(name)?;
    Some(split)
}

/// Returns the files that match the globs, in the order of the globs.
fn matching<'a>(files: &[SubsetFile<'a>], globs: &[String]) -> Result<Vec<&'a str>> {
    let mut found = Vec::new();
    for glob in globs.iter().map(|glob| glob.trim_start_matches("./")) {
        let pattern = pattern(glob)?;
        let matches = files.iter().filter(|(_, name)| pattern(name) && !is_skipped(name, glob));
        let before = found.len();
        let is_literal = !glob.contains(['*', '?', '[']);
        found.extend(matches.map(|file| file.0));
        ensure!(
            found.len() > before || !is_literal,
            "its card names {glob}, which is missing, or not Parquet, JSON or CSV"
        );
    }
    Ok(found)
}

/// Compiles a glob in which only `**` matches across folders.
pub fn pattern(glob: &str) -> Result<impl Fn(&str) -> bool> {
    let pattern = Pattern::new(glob).with_context(|| format!("{glob} is not a valid glob"))?;
    Ok(move |path: &str| {
        pattern.matches_with(path, MatchOptions { require_literal_separator: true, ..MatchOptions::new() })
    })
}

/// Returns whether a file is skipped. Hidden files and metadata count as data only if the glob names them explicitly.
fn is_skipped(path: &str, glob: &str) -> bool {
    let hidden = |path: &str| {
        path.split('/').filter(|part| part.starts_with('.')).count()
            + folders(path).filter(|folder| folder.starts_with("__")).count()
    };
    hidden(path) != hidden(glob) || (NOT_DATA.contains(&file_name(path)) && file_name(path) != file_name(glob))
}

/// Keeps only the files in the most common format. Files in another format usually hold the same rows.
fn keep_most_common_format(mut files: Vec<&str>) -> Vec<&str> {
    let count = |at: usize| files.iter().filter(|file| format_index(file) == Some(at)).count();
    let reader = (0..FORMATS.len()).max_by_key(|&at| count(at)).map(|at| FORMATS[at].1);
    let mut others: Vec<&str> =
        files.extract_if(.., |file| format_index(file).map(|at| FORMATS[at].1) != reader).collect();
    others.retain(|other| files.iter().all(|file| stem(file) != stem(other)));
    if !others.is_empty() {
        let others = format_list(others);
        let reader = reader.unwrap_or_default();
        console::warn(format!(
            "most of the split's files are {reader}, so these are left out, as in `datasets`: {others}"
        ));
    }
    files
}

/// Returns the index of a file's format in [`FORMATS`]. Any of its extensions may match, as in `train.jsonl.zst`.
fn format_index(path: &str) -> Option<usize> {
    let name = file_name(path).to_lowercase();
    name.split('.').skip(1).find_map(|extension| FORMATS.iter().position(|(known, _)| *known == extension))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn folders(path: &str) -> impl Iterator<Item = &str> {
    path.rsplit_once('/').into_iter().flat_map(|(folders, _)| folders.split('/'))
}

/// Returns a file's name without its extensions and shard number.
fn stem(path: &str) -> &str {
    let name = file_name(path);
    let is_format = |at: &usize| FORMATS.iter().any(|(known, _)| name[at + 1..].to_lowercase().starts_with(known));
    let end = name.match_indices('.').map(|(at, _)| at).find(is_format).unwrap_or(name.len());
    shard(name).map_or(&name[..end], |(stem, _)| stem)
}

/// Parses a name such as `train-00000-of-00003.parquet` into its stem and its number of shards.
pub fn shard(name: &str) -> Option<(&str, usize)> {
    const DIGITS: usize = 5;
    let number_at =
        |start: usize| name.get(start..start + DIGITS).filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()));
    name.match_indices("-of-").find_map(|(at, separator)| {
        let index_start = at.checked_sub(DIGITS)?;
        number_at(index_start)?;
        let stem = name[..index_start].strip_suffix('-')?;
        let count = number_at(at + separator.len())?.parse().ok()?;
        Some((stem, count))
    })
}

/// Returns whether `name` contains `keyword` as a word. Digits separate words too.
fn has_keyword(name: &str, keyword: &str) -> bool {
    name.split(|c: char| c.is_ascii_digit() || "-._ ".contains(c)).any(|word| word == keyword)
}

fn has_any_keyword(name: &str) -> bool {
    SPLIT_KEYWORDS.iter().flat_map(|(_, keywords)| *keywords).any(|keyword| has_keyword(name, keyword))
}

/// Formats names as a list for a message, truncated if it is long.
pub fn format_list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const MAX_NAMES: usize = 60;
    let names: Vec<String> = names.into_iter().take(MAX_NAMES + 1).map(|name| format!("`{}`", name.as_ref())).collect();
    match names.len() {
        0 => "none".into(),
        count => names[..count.min(MAX_NAMES)].join(", ") + if count > MAX_NAMES { ", …" } else { "" },
    }
}
