//! Parses the `configs` section of a dataset card, which lists the dataset's subsets and the files of their splits.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::record::to_text;

/// The files that may hold the card's metadata. The second is pure YAML, and overrides the first.
pub const CARD_FILES: [&str; 2] = ["README.md", ".huggingface.yaml"];
/// Options with which the `datasets` library selects some of a file's rows or columns.
const UNSUPPORTED_OPTIONS: [&str; 8] =
    ["filters", "nrows", "skiprows", "skipfooter", "comment", "field", "columns", "usecols"];

/// Each split's name and globs.
type SplitGlobs = Vec<(String, Vec<String>)>;

pub struct Subset {
    pub name: String,
    pub is_default: bool,
    fields: Map<String, Value>,
}

/// Parses the subsets in a card file. Returns `None` if the file does not define any.
pub fn subsets(file: &str, contents: &str) -> Result<Option<Vec<Subset>>> {
    let yaml = if file == CARD_FILES[0] { front_matter(contents) } else { contents.into() };
    if !yaml.contains("configs") {
        return Ok(None);
    }
    let card: Value = serde_saphyr::from_str(&yaml)?;
    let subset = |config: &Value| {
        let name = to_text(config.get("config_name").context("one of its `configs` has no `config_name`")?);
        let fields = config.as_object().cloned().unwrap_or_default();
        Ok(Subset { is_default: name == "default" || config["default"] == true, name, fields })
    };
    match &card["configs"] {
        Value::Null => Ok(None),
        // Older cards list only names, which `datasets` no longer reads.
        Value::Array(configs) if configs.iter().all(Value::is_string) => Ok(None),
        Value::Array(configs) => configs.iter().map(subset).collect::<Result<_>>().map(Some),
        _ => bail!("its `configs` is not a list"),
    }
}

fn front_matter(card: &str) -> String {
    let mut lines = card.trim_start_matches('\u{feff}').trim_start().lines();
    let is_rule = |line: &str| line.trim_end() == "---";
    if !lines.next().is_some_and(is_rule) {
        return String::new();
    }
    lines.take_while(|line| !is_rule(line)).map(|line| format!("{line}\n")).collect()
}

impl Subset {
    /// Returns the subset's `data_dir` as a path prefix, which is empty or ends with a slash.
    pub fn folder(&self) -> String {
        let folder = self.fields.get("data_dir").filter(|folder| !folder.is_null()).map(to_text).unwrap_or_default();
        folder.split('/').filter(|part| !["", "."].contains(part)).map(|part| format!("{part}/")).collect()
    }

    /// Returns the subset's `data_files`, or `None` if its splits must be inferred from the files' names.
    pub fn globs(&self) -> Result<Option<SplitGlobs>> {
        if let Some(option) =
            UNSUPPORTED_OPTIONS.iter().find(|option| self.fields.get(**option).is_some_and(|set| !set.is_null()))
        {
            bail!("its card sets `{option}` for `{}`, which rlhf does not apply", self.name);
        }
        let list = |value: &Value| value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]);
        let paths = |value: &Value| list(value).iter().map(|path| path.as_str().map(Into::into)).collect::<Option<_>>();
        let Some(files) = self.fields.get("data_files").filter(|files| !files.is_null()) else { return Ok(None) };
        let splits: Option<SplitGlobs> = match paths(files) {
            Some(paths) => Some(vec![("train".into(), paths)]),
            None => {
                list(files).iter().map(|entry| Some((to_text(entry.get("split")?), paths(&entry["path"])?))).collect()
            }
        };
        let splits = splits.with_context(|| format!("the `data_files` of `{}` are not splits and paths", self.name))?;
        for (at, (name, _)) in splits.iter().enumerate() {
            ensure!(splits[..at].iter().all(|(earlier, _)| earlier != name), "its card has the split `{name}` twice");
        }
        Ok(Some(splits))
    }
}
