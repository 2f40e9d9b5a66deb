//! Builds the settings from their layers.
//!
//! Later wins: the defaults, the YAML file, `KEY=VALUE` arguments, and then `--plugin` and `--out`.

mod demo;
mod layers;
mod lengths;
mod objectives;
mod switches;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use rlhf_host::{Kind, Registry, Spec, suggestion};
use serde_json::Value;

use self::layers::{Layers, OPEN_MAPS};
use crate::config::{Assignment, Config, insert};
use crate::tree::{Objective, Plugins, Settings};
use crate::value::{Entry, Section, text};
use crate::verl;

/// What the user gave.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    /// If the command names one.
    pub objective: Option<Objective>,
    pub file: Option<PathBuf>,
    /// Whether a run wrote that file, as its `config.yaml`.
    pub is_stored: bool,
    /// `KEY=VALUE`
    pub overrides: Vec<String>,
    pub plugins: Vec<String>,
    pub out: Option<PathBuf>,
}

impl Config {
    pub fn resolve(inputs: &Inputs, registry: &Registry) -> Result<Self> {
        let mut config = Self::default();
        let mut layers = Layers::read(inputs)?;
        let [mut file, arguments] = layers.resolve()?;
        // Runs have stored it. A ground truth now always keeps its type.
        file.retain(|(key, _)| key != "reward.keep_types");
        let empty_file = inputs.file.as_ref().filter(|_| file.is_empty());
        if inputs.is_stored {
            let is_written = |key: &&String| verl::translate(key).is_empty();
            config.stored = file.iter().map(|(key, _)| key).filter(is_written).cloned().collect();
            for (key, _) in &arguments {
                verl::translate(key).iter().chain([key]).for_each(|key| _ = config.stored.remove(key));
            }
        }
        if let Some(path) = &inputs.file {
            config.apply(file, &layers).with_context(|| format!("in {}", path.display()))?;
        }
        config.apply(arguments, &layers)?;
        config.name_plugins(&inputs.plugins, registry)?;
        config.take_objective(inputs.objective)?;
        config.apply_switches()?;

        config.settings.trainer.out = inputs.out.clone().or(config.settings.trainer.out);

        let Settings { model, data, .. } = &config.settings;
        if model.path.is_none() && data.train_files.is_empty() && data.val_files.is_empty() {
            if let Some(path) = empty_file {
                bail!(
                    "{} is empty, and no model or data is named; fill it in, or leave it out to run the demo",
                    path.display()
                );
            }
            config.use_demo()?;
        }
        config.derive_defaults();
        config.secrets = layers.secrets;
        config.secrets.hide_environment();
        for Entry { key, value, .. } in config.settings.entries() {
            config.secrets.hide_from_console(&key, value);
        }
        Ok(config)
    }

    fn apply(&mut self, mut assignments: Vec<Assignment>, layers: &Layers) -> Result<()> {
        assignments.sort_by_key(|(key, _)| !verl::yields(key));
        for (key, value) in assignments {
            let is_set = self.assign(&key, &value).with_context(|| format!("{key}={} is not valid", text(&value)))?;
            if !is_set {
                let variable = layers.is_referred_to(&key).then_some("it serves only as a variable".into());
                let reason = verl::why_no_effect(&key, &value)?.or(variable).with_context(|| unknown(&key))?;
                self.report(&reason, &key);
            }
        }
        Ok(())
    }

    /// Sets what one of our keys or verl's stands for, and says whether it is either.
    fn assign(&mut self, key: &str, value: &Value) -> Result<bool> {
        let translated = verl::translate(key);
        let verl_key = (!translated.is_empty()).then_some(key);
        // verl's file of defaults has null for each older spelling.
        if value.is_null() && verl::yields(key) {
            return Ok(true);
        }
        for ours in if verl_key.is_some() { translated } else { vec![key.to_owned()] } {
            if !self.set(&ours, value, verl_key)? {
                return Ok(false);
            }
            self.given.insert(ours, key.into());
        }
        Ok(true)
    }

    fn set(&mut self, key: &str, value: &Value, verl_key: Option<&str>) -> Result<bool> {
        let Settings { data, reward, .. } = &mut self.settings;
        let maps =
            [&mut data.template_args, &mut reward.function.kwargs, &mut reward.weights, &mut reward.judge.options];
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
    fn name_plugins(&mut self, texts: &[String], registry: &Registry) -> Result<()> {
        let mut by_kind: BTreeMap<Kind, Vec<Spec>> = BTreeMap::new();
        for text in texts {
            let spec: Spec = text.parse()?;
            let plugin = registry.find(&spec, None)?;
            by_kind.entry(plugin.kind).or_default().push(Spec { name: Some(plugin.name), ..spec });
        }
        for (kind, specs) in by_kind {
            if let ([first, second, ..], false) = (specs.as_slice(), Plugins::takes_several(kind)) {
                bail!("`{first}` and `{second}` are both {kind} plugins, and a run has only one; leave one out");
            }
            for key in Plugins::keys_for(kind) {
                let slot = self.settings.plugins.slot(key)?;
                let spelling = format!("--plugin {}", specs[0]);
                let is_same =
                    |old: &Spec| registry.find(old, Some(kind)).is_ok_and(|old| Some(old.name) == specs[0].name);
                let replaces = !slot.specs.iter().all(is_same);
                slot.fill(specs.clone());
                if let Some(earlier) =
                    self.given.insert(format!("plugins.{key}"), spelling.clone()).filter(|_| replaces)
                {
                    self.report(&format!("{spelling} takes its place"), &earlier);
                }
            }
            self.settings.algorithm.kl_in_loss |= kind == Kind::Kl;
        }
        Ok(())
    }

    fn use_demo(&mut self) -> Result<()> {
        self.is_demo = true;
        for &(key, value) in demo::SETTINGS {
            // Whoever sets the epochs has chosen the run's length.
            let is_chosen = self.is_given(key) || (key == "trainer.steps" && self.is_given("trainer.epochs"));
            if !is_chosen {
                self.settings.set(key, &value.into())?;
            }
        }
        Ok(())
    }

    /// Defaults that follow other settings.
    fn derive_defaults(&mut self) {
        let given = &self.given;
        let unset = |key: &str| !given.contains_key(key);
        let Settings { data, actor, critic, rollout, val, checkpoint, trainer, .. } = &mut self.settings;
        // Whoever sets the steps has chosen the run's length, also when making a stored run longer.
        let lengthens = self.stored.contains("trainer.epochs") && !self.stored.contains("trainer.steps");
        if (unset("trainer.epochs") || lengthens) && !unset("trainer.steps") && trainer.steps.is_some() {
            trainer.epochs = None;
        }
        let actor = &mut actor.learning;
        let critic = &mut critic.learning;
        if unset("actor.mini_batch_size") {
            actor.mini_batch_size = actor.mini_batch_size.min(data.batch_size);
        }
        macro_rules! follow {
            ($($field:ident),+) => {$(
                if unset(concat!("critic.", stringify!($field))) {
                    critic.$field = actor.$field;
                }
            )+};
        }
        follow!(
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

fn unknown(key: &str) -> String {
    let ours = Settings::default().entries().into_iter().map(|entry| entry.key);
    let known: Vec<String> = ours.chain(verl::aliases().map(|(theirs, _)| theirs)).collect();
    let mut hint = suggestion(key, known.iter().map(String::as_str));
    if hint.is_empty() {
        let last = key.rsplit('.').next().unwrap_or(key);
        let namesake = known.iter().find(|known| known.rsplit('.').next() == Some(last));
        hint = namesake.map(|known| format!("; did you mean `{known}`?")).unwrap_or_default();
    }
    format!(
        "`{key}` is not a setting, or is one of verl's that rlhf does not support{hint}\n`rlhf settings` lists them \
         all."
    )
}
