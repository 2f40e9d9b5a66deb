//! Builds the settings from their layers, and writes them back as a file that repeats the run.
//!
//! Later wins: the defaults, the YAML file, `KEY=VALUE` arguments, and then `--plugin` and `--out`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rlhf_host::{Kind, Registry, Spec, suggestion};
use serde_json::{Map, Value, json};

use super::value::text;
use super::{Plugins, Section, Settings, demo, syntax, verl};

/// Of the YAML format.
const VERSION: u64 = 1;
const TEMPLATE_ARGS: &str = "data.template_args.";

/// What the user gave.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    pub file: Option<PathBuf>,
    /// `KEY=VALUE`
    pub overrides: Vec<String>,
    pub plugins: Vec<String>,
    pub out: Option<PathBuf>,
}

/// The settings, with a record of which were given and which play no part.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub settings: Settings,
    pub is_demo: bool,
    /// Our key, and how the user spelt it.
    given: BTreeMap<String, String>,
    /// For each reason, the keys as the user spelt them.
    not_applying: BTreeMap<String, Vec<String>>,
    /// Keys and sections that this run has no use for.
    unused: Vec<String>,
}

type Assignment = (String, Value);

impl Config {
    pub fn resolve(inputs: &Inputs, registry: &Registry) -> Result<Self> {
        let mut config = Self::default();
        if let Some(path) = &inputs.file {
            read_file(path).and_then(|file| config.apply(file)).with_context(|| format!("in {}", path.display()))?;
        }
        config.apply(parse_overrides(&inputs.overrides)?)?;
        config.name_plugins(&inputs.plugins, registry)?;
        config.settings.trainer.out = inputs.out.clone().or(config.settings.trainer.out);

        let Settings { model, data, .. } = &config.settings;
        if model.path.is_none() && data.train_files.is_empty() && data.val_files.is_empty() {
            config.use_demo()?;
        }
        config.derive_defaults();
        Ok(config)
    }

    fn apply(&mut self, mut assignments: Vec<Assignment>) -> Result<()> {
        assignments.sort_by_key(|(key, _)| !verl::is_general(key));
        for (key, value) in assignments {
            let translated = verl::translate(&key);
            let verl_key = (!translated.is_empty()).then_some(key.as_str());
            for ours in if verl_key.is_some() { translated } else { vec![key.clone()] } {
                if self.set(&ours, &value, verl_key).with_context(|| format!("{key}={} is not valid", text(&value)))? {
                    self.given.insert(ours, key.clone());
                } else {
                    self.report(verl::why_not_applying(&key).with_context(|| unknown(&key))?, &key);
                }
            }
        }
        Ok(())
    }

    fn set(&mut self, key: &str, value: &Value, verl_key: Option<&str>) -> Result<bool> {
        if let Some(name) = key.strip_prefix(TEMPLATE_ARGS) {
            self.settings.data.template_args.insert(name.into(), syntax::typed(value));
            return Ok(true);
        }
        match key.strip_prefix("plugins.") {
            Some(slot) => self.settings.plugins.set_from(slot, value, verl_key),
            // verl's `data.seed=null` asks for no seed in particular.
            None if key == "seed" && value.is_null() => Ok(true),
            None => self.settings.set(key, value),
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
            if let ([first, second, ..], false) = (specs.as_slice(), kind == Kind::Shaper) {
                bail!("`{first}` and `{second}` are both {kind} plugins, and a run has only one; leave one out");
            }
            for key in Plugins::keys_for(kind) {
                let (slot, spelling) = (self.settings.plugins.slot(key)?, format!("--plugin {}", specs[0]));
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
        let Settings { data, actor, critic, rollout, val, .. } = &mut self.settings;
        let (actor, critic) = (&mut actor.learning, &mut critic.learning);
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
            micro_batch_size,
            recompute
        );
        // As in vLLM and verl, 0 means off.
        for count in [
            &mut rollout.top_k,
            &mut val.top_k,
            &mut val.every,
            &mut actor.lr_warmup_steps,
            &mut critic.lr_warmup_steps,
        ] {
            *count = count.filter(|&count| count > 0);
        }
    }

    pub fn is_given(&self, key: &str) -> bool {
        self.given.contains_key(key)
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

    /// Notes that what the user gave as `spelling` has no effect.
    pub fn report(&mut self, reason: &str, spelling: &str) {
        if !self.not_applying.values().flatten().any(|known| known == spelling) {
            self.not_applying.entry(reason.into()).or_default().push(spelling.into());
        }
    }

    /// A line for each reason that some given setting has no effect.
    pub fn not_applying(&self) -> impl Iterator<Item = String> {
        self.not_applying.iter().map(|(reason, keys)| format!("not applying, since {reason}: {}", keys.join(", ")))
    }

    /// The settings in force, by key. Those that only say where and within what limit to run are left out.
    pub fn in_force(&self) -> Vec<Assignment> {
        let unused = || self.unused.iter().map(String::as_str).chain(["trainer.out", "trainer.memory_gb"]);
        let entries =
            self.settings.entries().into_iter().filter(|entry| !unused().any(|key| is_within(&entry.key, key)));
        entries.map(|entry| (entry.key, entry.value)).collect()
    }

    pub fn to_yaml(&self) -> Result<String> {
        let mut tree = json!({ "version": VERSION });
        for (key, value) in self.in_force() {
            *key.split('.').fold(&mut tree, |node, part| &mut node[part]) = value;
        }
        Ok(serde_saphyr::to_string(&tree)?)
    }

    /// The settings of an earlier run, exactly as it stored them.
    pub fn stored(path: &Path) -> Result<Settings> {
        let mut config = Self::default();
        read_file(path).and_then(|file| config.apply(file)).with_context(|| format!("in {}", path.display()))?;
        Ok(config.settings)
    }
}

fn is_within(key: &str, section: &str) -> bool {
    key.strip_prefix(section).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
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
        "`{key}` is not a setting, or is one of verl's that rlhf does not support{hint}\n`rlhf settings` lists them all."
    )
}

fn read_file(path: &Path) -> Result<Vec<Assignment>> {
    let yaml = std::fs::read_to_string(path).context("cannot read the config file")?;
    let mut tree = match serde_saphyr::from_str(&yaml)? {
        Value::Object(tree) => tree,
        Value::Null => Map::new(),
        _ => bail!("a config file holds a mapping, as in `actor: {{lr: 1e-6}}`"),
    };
    if let Some(version) = tree.shift_remove("version") {
        ensure!(version == VERSION, "its version is {version}, and this rlhf reads version {VERSION}; upgrade rlhf");
    }
    Ok(tree.into_iter().flat_map(|(key, value)| flatten(key, value)).collect())
}

fn flatten(key: String, value: Value) -> Vec<Assignment> {
    match value {
        Value::Object(map) if !key.starts_with(TEMPLATE_ARGS) => {
            map.into_iter().flat_map(|(name, value)| flatten(format!("{key}.{name}"), value)).collect()
        }
        value => vec![(key, value)],
    }
}

fn parse_overrides(arguments: &[String]) -> Result<Vec<Assignment>> {
    let mut pairs = Vec::new();
    for argument in arguments {
        let (key, value) =
            argument.split_once('=').with_context(|| format!("`{argument}` is not of the form KEY=VALUE"))?;
        pairs.push((key.trim().trim_start_matches('+'), value));
    }
    let mut assignments = Vec::new();
    for &(key, value) in &pairs {
        let parsed = interpolate(value, &pairs, 0).and_then(|value| syntax::parse(&value));
        assignments.extend(flatten(key.into(), parsed.with_context(|| format!("{key}={value} is not valid"))?));
    }
    Ok(assignments)
}

/// Replaces each `${key}` with the value that the command line gives that key.
fn interpolate(value: &str, pairs: &[(&str, &str)], depth: usize) -> Result<String> {
    let Some((before, (key, after))) =
        value.split_once("${").and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    else {
        return Ok(value.into());
    };
    ensure!(depth < 16, "it refers to itself, or holds too many references");
    let (_, found) = pairs
        .iter()
        .rfind(|(name, _)| *name == key)
        .with_context(|| format!("`{key}` is not set on the command line"))?;
    let found = interpolate(found.trim_matches(['"', '\'']), pairs, depth + 1)?;
    Ok(format!("{before}{found}{}", interpolate(after, pairs, depth + 1)?))
}
