//! How users name a plugin: `NAME`, `KIND/NAME`, `PATH` or `PATH#NAME`, then optionally `:key=value,...`.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Error, Result, bail, ensure};

use crate::Kind;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spec {
    pub kind: Option<Kind>,
    pub path: Option<PathBuf>,
    /// Absent only beside a path.
    pub name: Option<String>,
    /// In the order given; a later one wins.
    pub params: Vec<(String, String)>,
}

impl FromStr for Spec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // A colon that is followed by a path separator is a Windows drive's.
        let colon = text.match_indices(':').map(|(at, _)| at).find(|&at| !text[at + 1..].starts_with(['\\', '/']));
        let (target, params) = colon.map_or((text, ""), |at| (&text[..at], &text[at + 1..]));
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
        let (kind, name) = name.split_once('/').map_or((None, name), |(kind, name)| (Some(kind), name));
        Ok(Self { kind: kind.map(str::parse).transpose()?, name: Some(name.to_owned()), ..spec })
    }
}

fn is_path(target: &str) -> bool {
    let is_file = [".so", ".dylib", ".dll"].iter().any(|suffix| target.contains(suffix)) || target.ends_with(".py");
    let qualified =
        target.split_once('/').is_some_and(|(kind, name)| kind.parse::<Kind>().is_ok() && !name.contains('/'));
    is_file || (target.contains(['/', '\\']) && !qualified)
}

/// Splits at each comma that starts another `key=`, so that values such as lists and patterns can hold commas.
fn parse_params(params: &str, whole: &str) -> Result<Vec<(String, String)>> {
    let is_key = |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    let mut parsed: Vec<(String, String)> = Vec::new();
    for piece in params.split(',').filter(|_| !params.is_empty()) {
        match (piece.split_once('='), parsed.last_mut()) {
            (Some((key, value)), _) if is_key(key.trim()) => parsed.push((key.trim().into(), value.into())),
            (_, Some((_, value))) => *value += &format!(",{piece}"),
            (_, None) => bail!("in the plugin `{whole}`, `{piece}` is not of the form key=value"),
        }
    }
    Ok(parsed)
}

impl fmt::Display for Spec {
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
