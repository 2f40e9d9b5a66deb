//! Expands `--vary NAME=A,B` into the settings of each combination of values.

use anyhow::{Context, Result, ensure};
use rlhf_data::stable_hash;
use rlhf_host::{Kind, PluginSpec, Registry};
use rlhf_settings::{Inputs, our_key};
use rlhf_track::secrets::Secrets;
use serde_json::Value;

/// The value that turns a kind of plugin off.
const NONE: &str = "none";

/// One `--vary` argument.
pub struct Axis {
    pub name: String,
    /// The kind of plugin that `name` refers to, or `None` if it names a setting.
    kind: Option<Kind>,
    values: Vec<String>,
}

impl Axis {
    pub fn parse_all(arguments: &[String]) -> Result<Vec<Self>> {
        let mut axes: Vec<Self> = Vec::new();
        for argument in arguments {
            let (name, list) =
                argument.split_once('=').with_context(|| format!("--vary {argument} is not of the form NAME=A,B"))?;
            let values = split_values(list);
            ensure!(
                axes.iter().all(|axis| axis.name != name),
                "`{name}` is varied twice; list all its values in one --vary"
            );
            let is_new = |(at, value): (usize, &String)| !value.is_empty() && !values[..at].contains(value);
            ensure!(values.iter().enumerate().all(is_new), "--vary {argument} has an empty or repeated value");
            let key =
                if name.parse::<Kind>().is_ok() { "plugins.any".into() } else { our_key(name.trim_start_matches('+')) };
            let listed = Value::from(values.clone());
            ensure!(
                Secrets::from_environment().masked(&key, listed.clone()) == listed,
                "--vary {name} lists a secret, which would name the runs' folders; \
                 list variables, as in ${{oc.env:NAME}}"
            );
            axes.push(Self { name: name.into(), kind: name.parse().ok(), values });
        }
        Ok(axes)
    }

    fn apply(&self, value: &str, inputs: &mut Inputs, registry: &Registry) -> Result<()> {
        let Some(kind) = self.kind else {
            inputs.overrides.push(format!("{}={value}", self.name));
            return Ok(());
        };
        let is_of_kind = |text: &String| {
            text.parse().and_then(|spec| registry.find(&spec, None)).is_ok_and(|plugin| plugin.kind == kind)
        };
        inputs.plugins.retain(|text| !is_of_kind(text));
        match (kind, value) {
            (Kind::Shaper, NONE) => inputs.overrides.push("plugins.shapers=[]".into()),
            (Kind::Parallel, NONE) => inputs.overrides.push("plugins.parallel=[]".into()),
            (Kind::Curriculum, NONE) => inputs.overrides.push("plugins.curriculum=null".into()),
            (Kind::Kl, NONE) => inputs.overrides.push("algorithm.kl_in_loss=false".into()),
            _ => {
                let spec: PluginSpec = value.parse()?;
                let name = registry.find(&spec, Some(kind))?.name;
                inputs.plugins.push(PluginSpec { kind: Some(kind), name: Some(name), ..spec }.to_string());
            }
        }
        Ok(())
    }
}

/// Splits a list at commas, except inside brackets and between a plugin's parameters. For example,
/// `gae:gamma=1,lam=0.9,grpo` has two values.
fn split_values(list: &str) -> Vec<String> {
    let mut values: Vec<String> = Vec::new();
    for piece in list.split(',') {
        let is_param = piece.split_once('=').is_some_and(|(key, _)| !key.contains(':'));
        let is_open = |value: &str| value.matches(['[', '{']).count() > value.matches([']', '}']).count();
        match values.last_mut() {
            Some(last) if is_open(last) || (is_param && last.contains(':')) => *last += &format!(",{piece}"),
            _ => values.push(piece.trim().into()),
        }
    }
    values
}

/// One combination of values, which is trained once for each seed.
#[derive(Clone, Default)]
pub struct Variant {
    /// The value on each axis.
    pub values: Vec<String>,
    /// A description such as `advantage=gae actor.lr=1e-5`.
    pub label: String,
    pub folder_name: String,
    pub inputs: Inputs,
    pub first_seed: u64,
    /// Each dump folder setting and its value. Every run gets its own subfolder there.
    pub dump_dirs: Vec<(&'static str, std::path::PathBuf)>,
}

impl Variant {
    /// Returns every combination of the axes' values, applied to the `base` settings.
    pub fn all(base: &Inputs, axes: &[Axis], registry: &Registry) -> Result<Vec<Self>> {
        let mut variants = vec![Self { inputs: base.clone(), ..Self::default() }];
        for axis in axes {
            let mut extended = Vec::new();
            for variant in &variants {
                for value in &axis.values {
                    extended.push(variant.with_value(axis, value, registry)?);
                }
            }
            variants = extended;
        }
        Ok(variants)
    }

    fn with_value(&self, axis: &Axis, value: &str, registry: &Registry) -> Result<Self> {
        let mut variant = self.clone();
        let choice = format!("{}={value}", axis.name);
        axis.apply(value, &mut variant.inputs, registry).with_context(|| format!("--vary {choice}"))?;
        variant.values.push(value.into());
        variant.label = format!("{} {choice}", self.label).trim_start().into();
        variant.folder_name = folder_name(&variant.label);
        Ok(variant)
    }
}

/// Turns a label into a folder name. If the label has unsafe characters or is too long, it is sanitized and gets a hash
/// to keep it unique.
fn folder_name(label: &str) -> String {
    let plain = label.replace(' ', ",");
    let safe: String = plain
        .chars()
        .map(|c| if c.is_ascii_alphanumeric() || "=,._+-".contains(c) { c } else { '_' })
        .take(120)
        .collect();
    if safe == plain { safe } else { format!("{safe}-{:08x}", stable_hash(label.bytes().map(u32::from)) as u32) }
}
