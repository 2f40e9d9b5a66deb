//! Parses the text by which users select a plugin: `NAME`, `KIND/NAME`, `PATH` or `PATH#NAME`, optionally followed by
//! `:key=value,...`.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Error, Result, bail, ensure};

use crate::Kind;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PluginSpec {
    pub kind: Option<Kind>,
    pub path: Option<PathBuf>,
    /// This is `None` only if `path` is set.
    pub name: Option<String>,
    /// The parameters in the order given. If a key is repeated, its last value is used.
    pub params: Vec<(String, String)>,
}

impl FromStr for PluginSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // A colon that is followed by a path separator belongs to a Windows drive letter.
        let mut colons = text.match_indices(':').map(|(offset, _)| offset);
        let (target, params) = match colons.find(|&offset| !text[offset + 1..].starts_with(['\\', '/'])) {
            Some(colon) => (&text[..colon], &text[colon + 1..]),
            None => (text, ""),
        };
        let target = target.trim();
        ensure!(!target.is_empty(), "the plugin `{text}` has no name; write NAME or NAME:key=value");

        let mut spec = Self { params: parse_params(params, text)?, ..Self::default() };
        let name = match target.rsplit_once('#') {
            Some((path, name)) if !name.contains('.') => {
                spec.path = Some(path.into());
                name
            }
            _ if is_path(target) => return Ok(Self { path: Some(target.into()), ..spec }),
            _ => target,
        };
        let (kind, name) = match name.split_once('/') {
            Some((kind, name)) => (Some(kind.parse()?), name),
            None => (None, name),
        };
        Ok(Self { kind, name: Some(name.to_owned()), ..spec })
    }
}

/// Returns whether `target` is a file path, as opposed to `NAME` or `KIND/NAME`.
fn is_path(target: &str) -> bool {
    let is_file = [".so", ".dylib", ".dll"].iter().any(|suffix| target.contains(suffix)) || target.ends_with(".py");
    let is_kind_and_name =
        target.split_once('/').is_some_and(|(kind, name)| kind.parse::<Kind>().is_ok() && !name.contains('/'));
    is_file || (target.contains(['/', '\\']) && !is_kind_and_name)
}

/// Splits at each comma that starts another `key=`, so that values such as lists and patterns can hold commas.
fn parse_params(params: &str, whole: &str) -> Result<Vec<(String, String)>> {
    let is_key = |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    let mut parsed: Vec<(String, String)> = Vec::new();
    if params.is_empty() {
        return Ok(parsed);
    }
    for piece in params.split(',') {
        match (piece.split_once('='), parsed.last_mut()) {
            (Some((key, value)), _) if is_key(key.trim()) => parsed.push((key.trim().into(), value.into())),
            (_, Some((_, value))) => *value += &format!(",{piece}"),
            (_, None) => bail!("in the plugin `{whole}`, `{piece}` is not of the form key=value"),
        }
    }
    Ok(parsed)
}

impl fmt::Display for PluginSpec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(path) = &self.path {
            write!(f, "{}{}", path.display(), if self.name.is_some() { "#" } else { "" })?;
        }
        if let Some(name) = &self.name {
            write!(f, "{}{name}", self.kind.map(|kind| format!("{kind}/")).unwrap_or_default())?;
        }
        for (index, (key, value)) in self.params.iter().enumerate() {
            write!(f, "{}{key}={value}", if index == 0 { ':' } else { ',' })?;
        }
        Ok(())
    }
}
