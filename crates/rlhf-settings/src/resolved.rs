//! The final settings of a run, and the `config.yaml` that reproduces them.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::Result;
use rlhf_track::secrets::Secrets;
use serde_json::{Map, Value};

use crate::draft::DraftSettings;
use crate::read::CONFIG_VERSION;
use crate::tree::{Entry, Objective, OnResume, RunFacts, Section, Settings};
use crate::value::{insert, is_within};

/// Settings that can only be read. They dereference to [`Settings`].
#[derive(Clone)]
pub struct ResolvedSettings {
    values: Settings,
    /// How the settings were given, and which are unused.
    draft: Arc<DraftSettings>,
}

impl Deref for ResolvedSettings {
    type Target = Settings;

    fn deref(&self) -> &Settings {
        &self.values
    }
}

impl ResolvedSettings {
    /// Freezes a draft, once `facts` say which of its settings apply.
    pub fn new(mut draft: DraftSettings, facts: &RunFacts) -> Self {
        draft.mark_inapplicable(facts);
        Self { values: std::mem::take(&mut draft.settings), draft: draft.into() }
    }

    /// Returns the same run's settings with other values, such as another micro-batch size.
    pub fn with_values(&self, values: Settings) -> Self {
        Self { values, draft: self.draft.clone() }
    }

    pub fn is_demo(&self) -> bool {
        self.draft.is_demo
    }

    pub fn is_given(&self, key: &str) -> bool {
        self.draft.is_given(key)
    }

    /// Whether a setting comes from a run's own `config.yaml`, and not from the user.
    pub fn is_stored(&self, key: &str) -> bool {
        self.draft.is_stored(key)
    }

    pub fn secrets(&self) -> &Secrets {
        &self.draft.secrets
    }

    /// Returns one line for each reason why some of the given settings have no effect.
    pub fn not_applying(&self) -> impl Iterator<Item = String> {
        let reasons = self.draft.not_applying.iter();
        reasons.map(|(reason, keys)| format!("not applying, since {reason}: {}", keys.join(", ")))
    }

    /// Returns each setting that is stored with the run, in the order of the manual, with secrets masked.
    pub fn masked(&self) -> impl Iterator<Item = (String, Value)> {
        self.stored_entries().map(|entry| {
            let value = self.secrets().masked(&entry.key, entry.value);
            (entry.key, value)
        })
    }

    /// Formats the run's `config.yaml`. A secret is written as a reference to an environment variable.
    pub fn to_yaml(&self) -> Result<String> {
        let mut tree = Map::from_iter([("version".into(), CONFIG_VERSION.into())]);
        for Entry { key, value, .. } in self.stored_entries() {
            let mut env_reference = |name: &str, _: &str| format!("${{oc.env:{name}}}");
            let value = self.secrets().replaced(&key, escape_references(value), &mut env_reference);
            insert(&mut tree, &key, value);
        }
        Ok(serde_saphyr::to_string(&tree)?)
    }

    fn stored_entries(&self) -> impl Iterator<Item = Entry> {
        self.values.entries().into_iter().filter(|entry| {
            let is_unused = self.draft.unused.iter().any(|unused| is_within(&entry.key, unused));
            // A config that names no objective means PPO.
            let is_implied = entry.key == "objective" && self.objective == Objective::Ppo;
            !is_unused && !is_implied && entry.on_resume() != OnResume::NotStored
        })
    }
}

/// Escapes each `${`, so that reading the value back does not take it for a reference.
fn escape_references(value: Value) -> Value {
    match value {
        Value::String(text) => text.replace("${", "\\${").into(),
        Value::Array(items) => items.into_iter().map(escape_references).collect(),
        Value::Object(fields) => fields.into_iter().map(|(name, value)| (name, escape_references(value))).collect(),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use rlhf_host::Registry;

    use super::*;
    use crate::{Command, Inputs};

    fn resolve(overrides: &str, facts: &RunFacts) -> ResolvedSettings {
        let inputs = Inputs { overrides: overrides.split(' ').map(Into::into).collect(), ..Inputs::default() };
        let draft = DraftSettings::read(&inputs, &Registry::search(&[]).unwrap()).unwrap();
        ResolvedSettings::new(draft, facts)
    }

    #[test]
    fn a_setting_whose_condition_fails_is_reported_and_not_stored() {
        let settings = resolve("guard.max_kl=3", &RunFacts::default());
        assert_eq!(
            Vec::from_iter(settings.not_applying()),
            ["not applying, since rollback is off (guard.rollback): guard.max_kl"]
        );
        assert!(!settings.to_yaml().unwrap().contains("max_kl"));
    }

    #[test]
    fn a_setting_whose_condition_holds_is_stored() {
        let settings = resolve("guard.max_kl=3 guard.rollback=true", &RunFacts::default());
        assert_eq!(settings.not_applying().count(), 0);
        assert!(settings.to_yaml().unwrap().contains("max_kl: 3"));
    }

    #[test]
    fn a_setting_overrides_the_commands_of_its_section() {
        let serving = RunFacts { command: Command::Serve, ..RunFacts::default() };
        let settings = resolve("actor.lr=1 actor.max_tokens=64", &serving);
        assert_eq!(
            Vec::from_iter(settings.not_applying()),
            ["not applying, since this command only answers: actor.lr"]
        );
    }

    #[test]
    fn the_actor_and_the_critic_are_judged_by_their_own_schedules() {
        let facts = RunFacts { has_critic: true, ..RunFacts::default() };
        let given = "model.path=m critic.lr_schedule=cosine critic.lr_cycles=1 actor.lr_cycles=1";
        assert_eq!(
            Vec::from_iter(resolve(given, &facts).not_applying()),
            ["not applying, since the schedule is constant: actor.lr_cycles"]
        );
    }
}
