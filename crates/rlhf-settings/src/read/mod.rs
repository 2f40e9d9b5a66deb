//! Reads the settings that the user gave.
//!
//! Each of these layers overrides the ones before it: the defaults, the YAML file, `KEY=VALUE` arguments, and then
//! `--plugin` and `--out`.

mod demo;
mod layers;
mod lengths;
mod migrate;
mod objectives;
mod switches;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use rlhf_host::{Kind, PluginSpec, Registry};
use serde_json::Value;

use self::layers::{Layers, OPEN_MAPS};
pub(crate) use self::migrate::CONFIG_VERSION;
pub use self::migrate::migrate_best_metric;
use crate::draft::DraftSettings;
use crate::hints::unknown_key;
use crate::tree::{Entry, Objective, Plugins, Section, Settings};
use crate::value::{insert, text};
use crate::verl;

/// A dotted key, as the user spelt it, and its value.
type Assignment = (String, Value);

/// What the user gave.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    /// The objective that the command implies, as `rlhf sft` does.
    pub objective: Option<Objective>,
    pub file: Option<PathBuf>,
    /// Whether `file` is a run's own `config.yaml`.
    pub is_stored: bool,
    /// The `KEY=VALUE` arguments.
    pub overrides: Vec<String>,
    pub plugins: Vec<String>,
    pub out: Option<PathBuf>,
}

impl DraftSettings {
    /// Merges the layers, and fills in every default that needs neither the model nor the data.
    pub fn read(inputs: &Inputs, registry: &Registry) -> Result<Self> {
        let mut draft = Self::default();
        let mut layers = Layers::read(inputs)?;
        let [file, arguments] = layers.resolve()?;
        let is_file_empty = file.is_empty();
        if inputs.is_stored {
            draft.stored = stored_keys(&file, &arguments);
        }
        if let Some(path) = &inputs.file {
            draft.apply(file, &layers).with_context(|| format!("in {}", path.display()))?;
            let model = &draft.settings.model;
            let adapter = model.lora_adapter.as_ref().map(|folder| folder.to_string_lossy().into());
            draft.model_in_file = adapter.or(model.path.clone());
        }
        draft.apply(arguments, &layers)?;
        draft.assign_plugins(&inputs.plugins, registry)?;
        draft.apply_objective(inputs.objective)?;
        draft.apply_switches()?;
        if inputs.out.is_some() {
            draft.settings.trainer.out = inputs.out.clone();
        }

        let settings = &draft.settings;
        if settings.model.path.is_none() && !settings.has_training_data() && !settings.has_validation_data() {
            if is_file_empty && let Some(path) = &inputs.file {
                bail!(
                    "{} is empty, and no model or data is named; fill it in, or leave it out to run the demo",
                    path.display()
                );
            }
            draft.use_demo()?;
        }
        draft.derive_defaults();

        draft.secrets = layers.secrets;
        draft.secrets.hide_environment();
        for Entry { key, value, .. } in draft.settings.entries() {
            draft.secrets.hide_from_console(&key, value);
        }
        Ok(draft)
    }

    fn apply(&mut self, mut assignments: Vec<Assignment>, layers: &Layers) -> Result<()> {
        assignments.sort_by_key(|(key, _)| !verl::is_low_priority(key));
        for (key, value) in assignments {
            let is_set = self.assign(&key, &value).with_context(|| format!("{key}={} is not valid", text(&value)))?;
            if !is_set {
                let reason = match verl::why_no_effect(&key, &value)? {
                    Some(reason) => reason,
                    None if layers.is_referred_to(&key) => "it serves only as a variable".into(),
                    None => bail!(unknown_key(&key)),
                };
                self.report_no_effect(&reason, &key);
            }
        }
        Ok(())
    }

    /// Sets the settings that one of our keys or verl's stands for. Returns false if the key is neither.
    fn assign(&mut self, key: &str, value: &Value) -> Result<bool> {
        let translated = verl::translate(key);
        let verl_key = (!translated.is_empty()).then_some(key);
        // verl's default config sets each of its deprecated keys to null.
        if value.is_null() && verl::is_low_priority(key) {
            return Ok(true);
        }
        let our_keys = if verl_key.is_some() { translated } else { vec![key.to_owned()] };
        for ours in our_keys {
            if !self.set(&ours, value, verl_key)? {
                return Ok(false);
            }
            self.given.insert(ours, key.into());
        }
        Ok(true)
    }

    fn set(&mut self, key: &str, value: &Value, verl_key: Option<&str>) -> Result<bool> {
        let Settings { data, reward, environment, .. } = &mut self.settings;
        let maps = [
            &mut data.template_args,
            &mut reward.function.kwargs,
            &mut reward.weights,
            &mut reward.judge.options,
            &mut environment.args,
        ];
        for (name, map) in OPEN_MAPS.iter().zip(maps) {
            if let Some(path) = key.strip_prefix(name).and_then(|rest| rest.strip_prefix('.')) {
                insert(map, path, value.clone());
                return Ok(true);
            }
        }
        match key.split_once('.') {
            Some(("plugins", slot)) => self.settings.plugins.set_from(slot, value, verl_key),
            Some(("verl", switch)) if verl_key.is_some() => self.switches.set(switch, value),
            // verl's `data.seed=null` asks for no seed in particular.
            None if key == "seed" && value.is_null() => Ok(true),
            _ => self.settings.set(key, value),
        }
    }

    /// Puts each `--plugin` in the slots of its kind.
    fn assign_plugins(&mut self, texts: &[String], registry: &Registry) -> Result<()> {
        let mut by_kind: BTreeMap<Kind, Vec<PluginSpec>> = BTreeMap::new();
        for text in texts {
            let spec: PluginSpec = text.parse()?;
            let plugin = registry.find(&spec, None)?;
            by_kind.entry(plugin.kind).or_default().push(PluginSpec { name: Some(plugin.name), ..spec });
        }
        for (kind, specs) in by_kind {
            if let [first, second, ..] = specs.as_slice()
                && !Plugins::takes_several(kind)
            {
                bail!("`{first}` and `{second}` are both {kind} plugins, and a run has only one; leave one out");
            }
            for key in Plugins::keys_for(kind) {
                let slot = self.settings.plugins.slot(key)?;
                let spelling = format!("--plugin {}", specs[0]);
                let is_same =
                    |old: &PluginSpec| registry.find(old, Some(kind)).is_ok_and(|old| Some(old.name) == specs[0].name);
                let replaces = !slot.specs.iter().all(is_same);
                slot.fill(specs.clone());
                let earlier = self.given.insert(format!("plugins.{key}"), spelling.clone());
                if replaces && let Some(earlier) = earlier {
                    self.report_no_effect(&format!("{spelling} takes its place"), &earlier);
                }
            }
            if kind == Kind::Kl {
                self.settings.algorithm.kl_in_loss = true;
            }
        }
        Ok(())
    }

    fn use_demo(&mut self) -> Result<()> {
        self.is_demo = true;
        for &(key, value) in demo::SETTINGS {
            // A user who sets the epochs has chosen the run's length.
            let is_chosen = self.is_given(key) || (key == "trainer.steps" && self.is_given("trainer.epochs"));
            if !is_chosen {
                self.settings.set(key, &value.into())?;
            }
        }
        Ok(())
    }

    /// Fills in the defaults that depend on other settings.
    fn derive_defaults(&mut self) {
        let given = &self.given;
        let unset = |key: &str| !given.contains_key(key);
        let Settings { data, actor, critic, rollout, val, checkpoint, trainer, .. } = &mut self.settings;
        // If the user sets `trainer.steps`, a default or stored `trainer.epochs` must not end the run sooner.
        let only_epochs_are_stored = self.stored.contains("trainer.epochs") && !self.stored.contains("trainer.steps");
        if (unset("trainer.epochs") || only_epochs_are_stored) && !unset("trainer.steps") && trainer.steps.is_some() {
            trainer.epochs = None;
        }
        let actor = &mut actor.learning;
        let critic = &mut critic.learning;
        if unset("actor.mini_batch_size") {
            actor.mini_batch_size = actor.mini_batch_size.min(data.batch_size);
        }
        macro_rules! critic_follows_actor {
            ($($field:ident),+) => {$(
                if unset(concat!("critic.", stringify!($field))) {
                    critic.$field = actor.$field;
                }
            )+};
        }
        critic_follows_actor!(
            mini_batch_size,
            epochs,
            shuffle,
            loss_agg_mode,
            loss_scale_factor,
            max_tokens,
            hold,
            micro_batch_size,
            recompute
        );
        // As in vLLM and verl, 0 means off.
        for count in [
            &mut rollout.top_k,
            &mut val.top_k,
            &mut val.every,
            &mut checkpoint.every,
            &mut actor.lr_warmup_steps,
            &mut critic.lr_warmup_steps,
        ] {
            *count = count.filter(|&count| count > 0);
        }
    }
}

/// Returns the keys that a run wrote into its `config.yaml`, except those that the command line sets again.
fn stored_keys(file: &[Assignment], arguments: &[Assignment]) -> BTreeSet<String> {
    // A run writes only our keys, so a verl key in the file was added by the user.
    let mut keys: BTreeSet<String> =
        file.iter().map(|(key, _)| key.clone()).filter(|key| verl::translate(key).is_empty()).collect();
    for (key, _) in arguments {
        keys.remove(key);
        for ours in verl::translate(key) {
            keys.remove(&ours);
        }
    }
    keys
}
