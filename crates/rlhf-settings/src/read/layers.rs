//! The YAML file and the command line as lists of dotted keys, with Hydra's `${references}` filled in.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rlhf_track::secrets::Secrets;
use serde_json::{Map, Value};

use super::migrate::migrate;
use super::{Assignment, Inputs};
use crate::syntax;
use crate::tree::{EXPERIMENT, PROJECT, Section, Settings};
use crate::value::{is_within, split_optional, text};
use crate::verl::our_key;

/// Settings that hold a mapping whose keys the user chooses. Their values are passed on unchanged.
pub const OPEN_MAPS: [&str; 5] =
    ["data.template_args", "reward.function.kwargs", "reward.weights", "reward.judge.options", "environment.args"];
/// Limits on the references that are followed, and on the bytes that they add. They stop a file that expands for ever.
const MAX_REFERENCES: usize = 10_000;
const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 32;

#[derive(Default)]
pub struct Layers {
    file: Vec<Assignment>,
    arguments: Vec<Assignment>,
    referred_to: BTreeSet<String>,
    pub secrets: Secrets,
    /// Whether the setting that is being interpolated is passed to the user's own code.
    is_passed_on: bool,
    references: usize,
    bytes: usize,
}

impl Layers {
    pub fn read(inputs: &Inputs) -> Result<Self> {
        let mut layers = Self { secrets: Secrets::from_environment(), ..Self::default() };
        if let Some(path) = &inputs.file {
            layers.file = read_file(path).with_context(|| format!("in {}", path.display()))?;
        }
        for argument in &inputs.overrides {
            let (key, value) = split_optional(argument, '=');
            let key = key.trim().trim_start_matches('+');
            if let Some(deleted) = key.strip_prefix('~') {
                layers.delete(deleted);
                continue;
            }
            let value = value.with_context(|| format!("`{argument}` is not of the form KEY=VALUE"))?;
            let parse = if is_in_open_map(&format!("{key}.")) { syntax::parse_typed } else { syntax::parse };
            let parsed = parse(value).with_context(|| format!("{key}={value} is not valid"))?;
            flatten(key.into(), parsed, &mut layers.arguments)?;
        }
        Ok(layers)
    }

    /// Implements Hydra's `~key`, which resets a setting to its default.
    fn delete(&mut self, key: &str) {
        for layer in [&mut self.file, &mut self.arguments] {
            layer.retain(|(given, _)| !is_within(given, key) && !is_same_setting(given, key));
        }
    }

    /// Returns the file's assignments and the command line's, with their references interpolated.
    pub fn resolve(&mut self) -> Result<[Vec<Assignment>; 2]> {
        // An environment variable need not be set if the command line overrides the setting that refers to it.
        let is_replaced = |key: &str| self.arguments.iter().any(|(later, _)| is_same_setting(later, key));
        let needs_environment = |value: &Value| text(value).contains("${oc.env:");
        self.file.retain(|(key, value)| !(needs_environment(value) && is_replaced(key)));
        let file = self.fill_layer(self.file.clone())?;
        let arguments = self.fill_layer(self.arguments.clone())?;
        Ok([file, arguments])
    }

    fn fill_layer(&mut self, mut layer: Vec<Assignment>) -> Result<Vec<Assignment>> {
        for (key, value) in &mut layer {
            self.is_passed_on =
                ["reward.function.kwargs", "environment.args"].iter().any(|map| is_within(&our_key(key), map));
            *value = self.fill(value, 0).with_context(|| format!("{key}={} is not valid", text(value)))?;
        }
        Ok(layer)
    }

    pub fn is_referred_to(&self, key: &str) -> bool {
        self.referred_to.contains(key)
    }

    /// Replaces each `${reference}` in a value.
    fn fill(&mut self, value: &Value, depth: usize) -> Result<Value> {
        ensure!(depth < MAX_DEPTH, "it refers to itself, or is nested deeper than the limit of {MAX_DEPTH}");
        let mut rest = match value {
            Value::Array(items) => return items.iter().map(|item| self.fill(item, depth + 1)).collect(),
            Value::Object(fields) => {
                return fields.iter().map(|(name, field)| Ok((name.clone(), self.fill(field, depth + 1)?))).collect();
            }
            Value::String(text) => text.as_str(),
            other => return Ok(other.clone()),
        };
        let mut filled = String::new();
        while let Some((before, after)) = rest.split_once("${") {
            if let Some(before) = before.strip_suffix('\\') {
                filled = format!("{filled}{before}${{");
                rest = after;
                continue;
            }
            let (reference, after) =
                after.split_once('}').context("a `${` is not closed; write `\\${` for those characters")?;
            let found = self.follow(reference.trim(), depth)?;
            if filled.is_empty() && before.is_empty() && after.is_empty() {
                return Ok(found);
            }
            filled = format!("{filled}{before}{}", text(&found));
            rest = after;
        }
        Ok((filled + rest).into())
    }

    /// Looks up a reference of the form `key`, `oc.select:key,default` or `oc.env:NAME,default`.
    fn follow(&mut self, reference: &str, depth: usize) -> Result<Value> {
        let (resolver, argument) = reference.split_once(':').unwrap_or(("oc.select", reference));
        let (name, default) = split_optional(argument, ',');
        let found = match resolver {
            "oc.env" => {
                let value = std::env::var(name).ok();
                if let Some(value) = &value {
                    self.secrets.record_interpolation(name, value, self.is_passed_on);
                }
                ensure!(
                    value.is_some() || default.is_some(),
                    "the environment variable `{name}` is not set; set it, or give the setting on the command line"
                );
                value.map(Value::from)
            }
            "oc.select" => self.value_of(name),
            _ => bail!("`{resolver}` is not supported in a reference; oc.env and oc.select are"),
        };
        let found = match found {
            Some(found) => found,
            None => syntax::parse(default.with_context(|| format!("`{name}` is not set"))?)?,
        };
        self.referred_to.insert(name.into());
        self.references += 1;
        self.bytes += text(&found).len();
        ensure!(
            self.references <= MAX_REFERENCES && self.bytes <= MAX_BYTES,
            "its references expand past the limit of {MAX_REFERENCES}, or of 1 MiB"
        );
        self.fill(&found, depth + 1)
    }

    /// Returns the last value that was given for a key under any spelling, or else its default.
    fn value_of(&self, key: &str) -> Option<Value> {
        let ours = our_key(key);
        let all = || self.file.iter().chain(&self.arguments);
        let given = all().rfind(|(given, _)| given == key).or_else(|| all().rfind(|(given, _)| our_key(given) == ours));
        let default = || match &*ours {
            "trainer.project" => Some(PROJECT.into()),
            "trainer.experiment" => Some(EXPERIMENT.into()),
            "verl.prompt_length" => self.value_of("data.max_prompt_length"),
            "verl.response_length" => self.value_of("data.max_response_length"),
            _ => Settings::default().entries().into_iter().find(|entry| entry.key == ours).map(|entry| entry.value),
        };
        given.map(|(_, value)| value.clone()).or_else(default)
    }
}

fn is_same_setting(a: &str, b: &str) -> bool {
    our_key(a) == our_key(b)
}

/// Whether a key lies below one of the [`OPEN_MAPS`].
fn is_in_open_map(key: &str) -> bool {
    let ours = our_key(key);
    OPEN_MAPS.iter().any(|map| ours != *map && is_within(&ours, map))
}

fn read_file(path: &Path) -> Result<Vec<Assignment>> {
    let yaml = rlhf_data::read_text(path).context("cannot read the config file")?;
    let hint = match yaml.lines().position(|line| line.trim_start_matches(' ').starts_with('\t')) {
        Some(at) => format!("line {} is indented with a tab, and YAML takes only spaces", at + 1),
        None => "it is not valid YAML, or passes the limits on nesting and aliases".into(),
    };
    let tree = match serde_saphyr::from_str(&yaml).context(hint)? {
        Value::Object(tree) => tree,
        Value::Null => Map::new(),
        _ => bail!("a config file holds a mapping, as in `actor: {{lr: 1e-6}}`"),
    };
    let mut assignments = Vec::new();
    flatten(String::new(), tree.into(), &mut assignments)?;
    migrate(&mut assignments)?;
    let mut seen = BTreeSet::new();
    match assignments.iter().find(|(key, _)| !seen.insert(key)) {
        Some((key, _)) => bail!("`{key}` is given twice; remove one"),
        None => Ok(assignments),
    }
}

/// Turns nested mappings into assignments to dotted keys.
fn flatten(key: String, value: Value, assignments: &mut Vec<Assignment>) -> Result<()> {
    ensure!(key.matches('.').count() < MAX_DEPTH, "`{key}` is nested deeper than the limit of {MAX_DEPTH}");
    let is_section =
        || Settings::default().entries().iter().any(|entry| entry.key != key && is_within(&entry.key, &key));
    match value {
        Value::Object(map) if !(map.is_empty() && is_in_open_map(&key)) => {
            // The names under an open map are the user's. Ours are in lower case, with underscores.
            let keeps_case = is_in_open_map(&format!("{key}."));
            for (name, value) in map {
                let name = if keeps_case { name } else { name.trim().to_lowercase().replace([' ', '-'], "_") };
                flatten(if key.is_empty() { name } else { format!("{key}.{name}") }, value, assignments)?;
            }
        }
        // YAML reads a section whose lines are all commented out as null.
        Value::Null if is_section() => {}
        value => assignments.push((key, value)),
    }
    Ok(())
}
