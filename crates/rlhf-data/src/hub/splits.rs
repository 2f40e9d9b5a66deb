//! Which of a data set's files make which split, as `datasets` decides it: by the card, or else by their names.

use anyhow::{Context, Result, bail, ensure};
use glob::{MatchOptions, Pattern};
use rlhf_track::console;

use super::card::Subset;

/// Which part of a hub data set to take, unless its name says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Split {
    Train,
    Validation,
}

const KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
/// In the order in which they are tried.
const FOR_VALIDATION: [&str; 8] = ["validation", "valid", "val", "dev", "test", "testing", "eval", "evaluation"];
/// Each extension with its reader. Of equally common ones, the later wins. Those that we cannot read are here so that
/// they are refused, and not passed over.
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

/// A path within the repository, and the same within its subset.
type File<'a> = (&'a str, String);
/// Each one's name and paths.
type Splits<'a> = Vec<(String, Vec<&'a str>)>;

/// `words` are a subset, a split, both or neither.
pub fn choose<'a>(paths: &'a [String], card: &[Subset], words: &[&str], wanted: Split) -> Result<Vec<&'a str>> {
    let mut paths: Vec<&str> = paths.iter().map(String::as_str).filter(|path| format(path).is_some()).collect();
    alphanumeric_sort::sort_str_slice(&mut paths);
    ensure!(!paths.is_empty(), "it has no Parquet, JSON or CSV files, and loading scripts are not run");
    ensure!(words.len() <= 2, "only a subset and a split may follow its name");
    let (splits, named, is_inferred) =
        if card.is_empty() { without_card(&paths, words)? } else { by_card(&paths, card, words)? };

    let names = listed(splits.iter().map(|(name, _)| name));
    let find = |name: &str| splits.iter().find(|(known, _)| known == name).cloned();
    let (name, files) = match (named, wanted) {
        (Some(word), _) => split_named(&splits, &word)
            .with_context(|| format!("it has no subset or split `{word}`; its splits are {names}"))?,
        (None, Split::Train) => find("train").with_context(|| format!("it has no train split; name one of {names}"))?,
        (None, Split::Validation) => FOR_VALIDATION
            .into_iter()
            .find_map(find)
            .with_context(|| format!("it has no validation split; name one of {names}"))?,
    };
    ensure!(!files.is_empty(), "no data file matches what its card says of the split `{name}`");
    for (other, theirs) in splits.iter().filter(|(other, _)| is_inferred && *other != name) {
        if let Some(file) = files.iter().find(|file| theirs.contains(file)) {
            bail!(
                "by its name, {file} is of both `{name}` and `{other}`; the files of `{name}` are {}",
                listed(&files)
            );
        }
    }
    Ok(in_one_format(files))
}

/// Of a local folder's files, those of one split, as on the hub. `None` if their names speak of no more than one.
pub fn local_split<'a>(paths: &[&'a str], wanted: Split) -> Result<Option<Vec<&'a str>>> {
    let splits = by_names(&within(paths, ""));
    if splits.len() < 2 {
        return Ok(None);
    }
    let names: &[&str] = if wanted == Split::Train { &["train"] } else { &FOR_VALIDATION };
    let found = names.iter().find_map(|wanted| splits.iter().find(|(name, _)| name == wanted));
    let (name, files) = found.with_context(|| {
        let known = listed(splits.iter().map(|(name, _)| name));
        format!("by their names, its files are of the splits {known}, and none is `{}`; name the files", names[0])
    })?;
    let is_also_other = |file: &&&str| splits.iter().any(|(other, theirs)| other != name && theirs.contains(file));
    if let Some(file) = files.iter().find(is_also_other) {
        bail!("by its name, {file} is of `{name}` and of another split too; name the files");
    }
    console::note(format!("Of the folder's splits, `{name}` is read: {}", listed(files)));
    Ok(Some(files.clone()))
}

/// The subset's splits, the word that is to name one, and whether they come from the files' names.
type Found<'a> = (Splits<'a>, Option<String>, bool);

fn by_card<'a>(paths: &[&'a str], card: &[Subset], words: &[&str]) -> Result<Found<'a>> {
    let names = listed(card.iter().map(|subset| &subset.name));
    let defaults: Vec<&Subset> = card.iter().filter(|subset| subset.is_default || card.len() == 1).collect();
    let named = words.first().and_then(|word| card.iter().find(|subset| subset.name == *word));
    let (subset, split) = match (named, words, &defaults[..]) {
        (Some(subset), ..) => (subset, words.get(1)),
        (None, [] | [_], [default]) => (*default, words.first()),
        (None, [], _) => bail!("it has several subsets; name one of {names}"),
        (None, [word, ..], _) => bail!("it has no subset `{word}`; name one of {names}, and then any split"),
    };
    let files = within(paths, &subset.folder());
    let globs = subset.globs()?;
    let is_inferred = globs.is_none();
    let splits = match globs {
        Some(globs) => {
            globs.into_iter().map(|(name, globs)| Ok((name, matching(&files, &globs)?))).collect::<Result<_>>()?
        }
        None => by_names(&files),
    };
    if let Some(word) = split.filter(|word| named.is_none() && split_named(&splits, word).is_none()) {
        let splits = listed(splits.iter().map(|(name, _)| name));
        bail!("it has no subset or split `{word}`; its subsets are {names}, and the default's splits {splits}");
    }
    Ok((splits, split.map(ToString::to_string), is_inferred))
}

/// `datasets` sees only one subset here. A word that is no split is a folder's or a file's whole name.
fn without_card<'a>(paths: &[&'a str], words: &[&str]) -> Result<Found<'a>> {
    let mut files = within(paths, "");
    for (at, &word) in words.iter().enumerate() {
        let splits = by_names(&files);
        let is_last = at + 1 == words.len();
        if is_last && split_named(&splits, word).is_some() {
            return Ok((splits, Some(word.into()), true));
        }
        let part: Vec<File> = files.iter().filter_map(|(path, name)| Some((*path, in_subset(name, word)?))).collect();
        ensure!(
            !part.is_empty() || word == "default",
            "it has no subset or split `{word}`; its splits are {}, and its files {}",
            listed(splits.iter().map(|(name, _)| name)),
            listed(files.iter().map(|(path, _)| path))
        );
        let is_whole = |(_, name): &File| stem(name) == word && !folders(name).any(has_any_keyword);
        if is_last && !part.is_empty() && part.iter().all(is_whole) {
            return Ok((vec![(word.into(), part.iter().map(|file| file.0).collect())], Some(word.into()), false));
        }
        files = if part.is_empty() { files } else { part };
    }
    Ok((by_names(&files), None, true))
}

/// A path without the folder `subset`; or as it is, if the file is named for the subset and a split.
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
    let is_split = |rest: &str| KEYWORDS.iter().any(|(_, keywords)| keywords.contains(&rest));
    (stem == subset || rest.is_some_and(is_split)).then(|| path.into())
}

/// A keyword, such as `dev`, names those of its split's files that have it.
fn split_named<'a>(splits: &Splits<'a>, word: &str) -> Option<(String, Vec<&'a str>)> {
    let by_keyword = || {
        let (split, _) = KEYWORDS.iter().find(|(_, keywords)| keywords.contains(&word))?;
        let (name, mut files) = splits.iter().find(|(name, _)| name == split)?.clone();
        files.retain(|file| file.split('/').any(|part| has_keyword(part, word)));
        (!files.is_empty()).then_some((name, files))
    };
    splits.iter().find(|(name, _)| name == word).cloned().or_else(by_keyword)
}

fn within<'a>(paths: &[&'a str], folder: &str) -> Vec<File<'a>> {
    paths.iter().filter_map(|path| Some((*path, path.strip_prefix(folder)?.into()))).collect()
}

/// The first rule that any file meets decides: shards in `data/`, keywords in folders, keywords in the files' own
/// names. With none, all are for training.
fn by_names<'a>(files: &[File<'a>]) -> Splits<'a> {
    let files: Vec<&File> = files.iter().filter(|(_, name)| !is_passed_over(name, "")).collect();
    let having = |test: &dyn Fn(&str) -> bool| files.iter().filter(|file| test(&file.1)).map(|file| file.0).collect();
    fn shard_of(path: &str) -> Option<&str> {
        Some(shard(path.strip_prefix("data/").filter(|name| !name.contains('/'))?)?.0)
    }
    let mut splits = Splits::new();
    for split in files.iter().filter_map(|(_, name)| shard_of(name)) {
        if splits.iter().all(|(known, _)| known != split) {
            splits.push((split.into(), having(&|name| shard_of(name) == Some(split))));
        }
    }
    for in_folders in [true, false] {
        if splits.is_empty() {
            let has = |path: &str, keyword: &str| match in_folders {
                true => folders(path).any(|folder| has_keyword(folder, keyword)),
                false => has_keyword(file_name(path), keyword),
            };
            let of = |keywords: &[&str]| having(&|path| keywords.iter().any(|keyword| has(path, keyword)));
            splits = KEYWORDS.iter().map(|(split, keywords)| (split.to_string(), of(keywords))).collect();
            splits.retain(|(_, files)| !files.is_empty());
        }
    }
    if splits.is_empty() && !files.is_empty() { vec![("train".into(), having(&|_| true))] } else { splits }
}

/// In the globs' order.
fn matching<'a>(files: &[File<'a>], globs: &[String]) -> Result<Vec<&'a str>> {
    let mut found = Vec::new();
    for glob in globs.iter().map(|glob| glob.trim_start_matches("./")) {
        let pattern = pattern(glob)?;
        let matches = files.iter().filter(|(_, name)| pattern(name) && !is_passed_over(name, glob));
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

/// Only `**` reaches into folders.
pub fn pattern(glob: &str) -> Result<impl Fn(&str) -> bool> {
    let pattern = Pattern::new(glob).with_context(|| format!("{glob} is not a valid glob"))?;
    Ok(move |path: &str| {
        pattern.matches_with(path, MatchOptions { require_literal_separator: true, ..MatchOptions::new() })
    })
}

/// Hidden files and metadata are data only if the glob asks for them.
fn is_passed_over(path: &str, glob: &str) -> bool {
    let hidden = |path: &str| {
        path.split('/').filter(|part| part.starts_with('.')).count()
            + folders(path).filter(|folder| folder.starts_with("__")).count()
    };
    hidden(path) != hidden(glob) || (NOT_DATA.contains(&file_name(path)) && file_name(path) != file_name(glob))
}

/// The commonest. Files in another usually hold the same rows.
fn in_one_format(mut files: Vec<&str>) -> Vec<&str> {
    let count = |at: usize| files.iter().filter(|file| format(file) == Some(at)).count();
    let reader = (0..FORMATS.len()).max_by_key(|&at| count(at)).map(|at| FORMATS[at].1);
    let mut others: Vec<&str> = files.extract_if(.., |file| format(file).map(|at| FORMATS[at].1) != reader).collect();
    others.retain(|other| files.iter().all(|file| stem(file) != stem(other)));
    if !others.is_empty() {
        let others = listed(others);
        let reader = reader.unwrap_or_default();
        console::warn(format!(
            "most of the split's files are {reader}, so these are left out, as in `datasets`: {others}"
        ));
    }
    files
}

/// Its place in `FORMATS`. Any extension counts, as in `train.jsonl.zst`.
fn format(path: &str) -> Option<usize> {
    let name = file_name(path).to_lowercase();
    name.split('.').skip(1).find_map(|extension| FORMATS.iter().position(|(known, _)| *known == extension))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn folders(path: &str) -> impl Iterator<Item = &str> {
    path.rsplit_once('/').into_iter().flat_map(|(folders, _)| folders.split('/'))
}

/// A file's name without its extensions and its shard's number.
fn stem(path: &str) -> &str {
    let name = file_name(path);
    let is_format = |at: &usize| FORMATS.iter().any(|(known, _)| name[at + 1..].to_lowercase().starts_with(known));
    let end = name.match_indices('.').map(|(at, _)| at).find(is_format).unwrap_or(name.len());
    shard(name).map_or(&name[..end], |(stem, _)| stem)
}

/// The start of a name such as `train-00000-of-00003.parquet`, and the count of shards.
pub fn shard(name: &str) -> Option<(&str, usize)> {
    let is_number = |digits: &&str| digits.bytes().all(|byte| byte.is_ascii_digit());
    name.match_indices("-of-").find_map(|(at, _)| {
        name.get(at.checked_sub(5)?..at).filter(is_number)?;
        Some((name[..at - 5].strip_suffix('-')?, name.get(at + 4..at + 9).filter(is_number)?.parse().ok()?))
    })
}

/// Digits part words too.
fn has_keyword(name: &str, keyword: &str) -> bool {
    name.split(|c: char| c.is_ascii_digit() || "-._ ".contains(c)).any(|word| word == keyword)
}

fn has_any_keyword(name: &str) -> bool {
    KEYWORDS.iter().flat_map(|(_, keywords)| *keywords).any(|keyword| has_keyword(name, keyword))
}

pub fn listed(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const MOST: usize = 60;
    let names: Vec<String> = names.into_iter().take(MOST + 1).map(|name| format!("`{}`", name.as_ref())).collect();
    match names.len() {
        0 => "none".into(),
        count => names[..count.min(MOST)].join(", ") + if count > MOST { ", …" } else { "" },
    }
}
