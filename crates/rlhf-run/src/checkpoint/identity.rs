//! What makes a run the same run: its settings, and the contents of its data, models and code.

use std::collections::BTreeMap;
use std::fmt;

use rlhf_host::PluginSpec;
use rlhf_settings::{OnResume, Section, Settings};
use rlhf_track::secrets::equal_unless_masked;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    /// The settings that the run uses, with secrets masked.
    pub settings: BTreeMap<String, Value>,
    /// For each setting that names data or a model, a hash of what it held. Files may move, but not change.
    pub contents: BTreeMap<String, String>,
    /// The hash of each plugin library, and of the reward's and the task's own files.
    pub code: BTreeMap<String, String>,
}

/// A setting that may not change on resume, and whose value differs from an earlier run's.
pub struct ChangedSetting {
    pub on_resume: OnResume,
    key: String,
    earlier: Value,
    current: Value,
}

impl fmt::Display for ChangedSetting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}={} where this one has {}", self.key, self.earlier, self.current)
    }
}

impl Identity {
    /// Returns the run's micro-batch size in tokens.
    pub fn max_tokens(&self) -> Option<usize> {
        self.settings.get("actor.max_tokens")?.as_u64().map(|tokens| tokens as usize).filter(|&tokens| tokens > 0)
    }

    /// Whether the run reduced its sharded gradients after every micro-batch.
    pub fn held_nothing(&self) -> bool {
        self.settings.get("actor.hold").is_some_and(|hold| hold == "nothing")
    }

    /// Returns `model.lora_experts`, which is unset in a LoRA run that could not adapt experts.
    pub fn lora_experts(&self) -> Option<bool> {
        self.settings.get("model.lora_experts")?.as_bool()
    }

    /// Returns the settings whose data or model is not what it was.
    pub fn changed_contents<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a String> {
        changed_hashes(&self.contents, &earlier.contents)
    }

    pub fn changed_code<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a String> {
        changed_hashes(&self.code, &earlier.code)
    }

    /// A setting that a run did not store, because it was unused or did not exist yet, counts as its default.
    pub fn changed_settings(&self, earlier: &Self) -> Vec<ChangedSetting> {
        let mut changes = Vec::new();
        for entry in Settings::default().entries() {
            let on_resume = entry.on_resume();
            if matches!(on_resume, OnResume::MayChange | OnResume::NotStored) || self.is_hashed(&entry.key, earlier) {
                continue;
            }
            let current = self.settings.get(&entry.key).unwrap_or(&entry.value);
            let before = earlier.settings.get(&entry.key).unwrap_or(&entry.value);
            let is_same = if entry.key.starts_with("plugins.") {
                current == before || are_same_plugins(current, before)
            } else {
                equal_unless_masked(current, before)
            };
            if !is_same {
                changes.push(ChangedSetting {
                    on_resume,
                    earlier: before.clone(),
                    current: current.clone(),
                    key: entry.key,
                });
            }
        }
        changes
    }

    /// Whether a setting is compared by the contents of its files, and not by their names. Validation data may also be
    /// added or dropped.
    fn is_hashed(&self, key: &str, earlier: &Self) -> bool {
        key == "data.val_files" || (self.contents.contains_key(key) && earlier.contents.contains_key(key))
    }
}

/// Returns the keys that both maps have, with different hashes.
fn changed_hashes<'a>(
    current: &'a BTreeMap<String, String>,
    earlier: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = &'a String> {
    current.iter().filter(|(key, hash)| earlier.get(*key).is_some_and(|before| before != *hash)).map(|(key, _)| key)
}

/// A library may have moved, and a later version of a plugin may have more parameters.
fn are_same_plugins(current: &Value, earlier: &Value) -> bool {
    let (Some(current), Some(earlier)) = (parse_plugins(current), parse_plugins(earlier)) else { return false };
    current.len() == earlier.len()
        && current.iter().zip(&earlier).all(|(current, earlier)| is_same_plugin(current, earlier))
}

fn parse_plugins(value: &Value) -> Option<Vec<PluginSpec>> {
    let texts = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    texts.iter().map(|text| text.as_str()?.parse().ok()).collect()
}

fn is_same_plugin(current: &PluginSpec, earlier: &PluginSpec) -> bool {
    let is_unchanged = |(name, before): &(String, String)| {
        let mut values = current.params.iter().filter(|(other, _)| other == name);
        values.any(|(_, value)| equal_unless_masked(&value.as_str().into(), &before.as_str().into()))
    };
    current.name == earlier.name && earlier.params.iter().all(is_unchanged)
}
