//! The settings of one job, with what was given and what plays no part, and the file that repeats them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rlhf_track::secrets::Secrets;
use serde_json::{Map, Value};

use crate::tree::{Objective, Settings};
use crate::value::{Section, is_within};
use crate::verl;

/// Of the YAML format.
pub const VERSION: u64 = 1;

pub type Assignment = (String, Value);

/// The settings, with a record of which were given and which play no part.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub settings: Settings,
    pub is_demo: bool,
    pub secrets: Secrets,
    /// Our key, and how the user spelt it.
    pub(crate) given: BTreeMap<String, String>,
    /// The keys that a run wrote into its `config.yaml`, and that the user has not given again.
    pub(crate) stored: BTreeSet<String>,
    pub(crate) switches: verl::Switches,
    /// For each reason, the keys as the user spelt them.
    pub(crate) not_applying: BTreeMap<String, Vec<String>>,
    /// Keys and sections that this run has no use for.
    unused: Vec<String>,
    /// Keys and sections that verl's keys have set otherwise than they did in release 0.1.0.
    pub(crate) corrected: Vec<&'static str>,
}

impl Config {
    /// What verl's `critic.enable` asks for, if it was given.
    pub fn wants_critic(&self) -> Option<bool> {
        self.switches.critic
    }

    /// The nodes and the ranks on each that verl's keys describe, if either was given.
    pub fn verl_cluster(&self) -> Option<[usize; 2]> {
        let verl::Switches { nodes, ranks_per_node, .. } = self.switches;
        nodes.or(ranks_per_node).map(|_| [nodes.unwrap_or(1), ranks_per_node.unwrap_or(8)])
    }

    /// The ranks that verl's sampler would split each matrix over.
    pub fn verl_tensor_ranks(&self) -> usize {
        self.switches.tensor_parallel
    }

    pub fn is_given(&self, key: &str) -> bool {
        self.given.contains_key(key)
    }

    /// Whether it was given, and under one of verl's keys.
    pub fn is_verls(&self, key: &str) -> bool {
        self.given.get(key).is_some_and(|spelling| spelling != key)
    }

    /// Whether it comes from a run's own `config.yaml`, and not from the user.
    pub fn is_stored(&self, key: &str) -> bool {
        self.stored.contains(key)
    }

    pub fn corrected(&self) -> &[&'static str] {
        &self.corrected
    }

    /// Notes that these keys or sections play no part: any that were given are reported, and none is written out.
    pub fn set_aside(&mut self, keys: &[&str], reason: &str) {
        let (aside, kept): (BTreeMap<_, _>, BTreeMap<_, _>) = std::mem::take(&mut self.given)
            .into_iter()
            .partition(|(given, _)| keys.iter().any(|key| is_within(given, key)));
        self.given = kept;
        // `--plugin` can fill two slots, and applies as long as either is used.
        for spelling in aside.values() {
            if !self.given.values().any(|kept| kept == spelling) {
                self.report(reason, spelling);
            }
        }
        self.unused.extend(keys.iter().map(ToString::to_string));
    }

    /// Notes that a setting was put in place of what the user gave for `key`, and reports that if it differs.
    pub fn overrule(&mut self, key: &str, differs: bool, reason: &str) {
        if let Some(spelling) = self.given.remove(key).filter(|_| differs) {
            self.report(reason, &spelling);
        }
    }

    /// Notes that what the user gave as `spelling` has no effect.
    pub fn report(&mut self, reason: &str, spelling: &str) {
        if !self.is_stored(spelling) && !self.not_applying.values().flatten().any(|known| known == spelling) {
            self.not_applying.entry(reason.into()).or_default().push(spelling.into());
        }
    }

    /// A line for each reason that some given setting has no effect.
    pub fn not_applying(&self) -> impl Iterator<Item = String> {
        self.not_applying.iter().map(|(reason, keys)| format!("not applying, since {reason}: {}", keys.join(", ")))
    }

    /// The settings in force, by key, with their secrets masked.
    pub fn in_force(&self) -> Vec<Assignment> {
        self.unmasked().into_iter().map(|(key, value)| (key.clone(), self.secrets.masked(&key, value))).collect()
    }

    /// Those that only say where, whence and within what limit to run are left out.
    fn unmasked(&self) -> Vec<Assignment> {
        let passing = [
            "trainer.out",
            "trainer.memory_gb",
            "checkpoint.resume",
            "checkpoint.resume_from",
            "checkpoint.allow_changed_code",
            "val.only",
        ];
        // PPO is what settings with no objective mean.
        let is_ppo = self.settings.objective == Objective::Ppo;
        let passing = passing.into_iter().chain(is_ppo.then_some("objective"));
        let unused = || self.unused.iter().map(String::as_str).chain(passing.clone());
        let entries =
            self.settings.entries().into_iter().filter(|entry| !unused().any(|key| is_within(&entry.key, key)));
        entries.map(|entry| (entry.key, entry.value)).collect()
    }

    /// A secret is written as a reference to the environment.
    pub fn to_yaml(&self) -> Result<String> {
        let mut tree = Map::from_iter([("version".into(), VERSION.into())]);
        for (key, value) in self.unmasked() {
            let value = self.secrets.replaced(&key, escaped(value), &mut |name, _| format!("${{oc.env:{name}}}"));
            insert(&mut tree, &key, value);
        }
        Ok(serde_saphyr::to_string(&tree)?)
    }
}

/// At a dotted path, in place of whatever stands in its way.
pub fn insert(map: &mut Map<String, Value>, path: &str, value: Value) {
    let Some((first, rest)) = path.split_once('.') else { return drop(map.insert(path.into(), value)) };
    let entry = map.entry(first).or_insert(Value::Null);
    let mut inner = if let Value::Object(inner) = entry.take() { inner } else { Map::new() };
    insert(&mut inner, rest, value);
    *entry = inner.into();
}

/// So that reading the value back takes nothing in it for a reference.
fn escaped(value: Value) -> Value {
    match value {
        Value::String(text) => text.replace("${", "\\${").into(),
        Value::Array(items) => items.into_iter().map(escaped).collect(),
        Value::Object(fields) => fields.into_iter().map(|(name, value)| (name, escaped(value))).collect(),
        other => other,
    }
}
