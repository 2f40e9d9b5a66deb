//! From `--vary NAME=A,B` to the settings of each combination.

use anyhow::{Context, Result, ensure};
use rlhf_data::stable_hash;
use rlhf_host::{Kind, Registry, Spec};
use rlhf_settings::{Inputs, our_key};
use rlhf_track::secrets::Secrets;
use serde_json::Value;

/// As a value for a kind of plugin: do without one.
const NONE: &str = "none";

pub struct Axis {
    pub name: String,
    /// If the name is a kind of plugin; else it is a setting.
    kind: Option<Kind>,
    values: Vec<String>,
}

impl Axis {
    pub fn parse_all(arguments: &[String]) -> Result<Vec<Self>> {
        let mut axes: Vec<Self> = Vec::new();
        for argument in arguments {
            let (name, list) =
                argument.split_once('=').with_context(|| format!("--vary {argument} is not of the form NAME=A,B"))?;
            let values = split(list);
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
                Secrets::of_environment().masked(&key, listed.clone()) == listed,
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
            (Kind::Kl, NONE) => inputs.overrides.push("algorithm.kl_in_loss=false".into()),
            _ => {
                let spec: Spec = value.parse()?;
                let name = registry.find(&spec, Some(kind))?.name;
                inputs.plugins.push(Spec { kind: Some(kind), name: Some(name), ..spec }.to_string());
            }
        }
        Ok(())
    }
}

/// Splits at commas, except within brackets and between a plugin's parameters, as in `gae:gamma=1,lam=0.9,grpo`.
fn split(list: &str) -> Vec<String> {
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

#[derive(Clone, Default)]
pub struct Variant {
    /// One for each axis.
    pub values: Vec<String>,
    /// As in `advantage=gae actor.lr=1e-5`.
    pub label: String,
    pub folder_name: String,
    pub inputs: Inputs,
    pub first_seed: u64,
    /// The settings that name folders for dumps. Each run gets its own within those.
    pub dumps: Vec<(&'static str, std::path::PathBuf)>,
}

impl Variant {
    pub fn all(base: &Inputs, axes: &[Axis], registry: &Registry) -> Result<Vec<Self>> {
        let mut variants = vec![Self { inputs: base.clone(), ..Self::default() }];
        for axis in axes {
            let mut longer = Vec::new();
            for (variant, value) in
                variants.iter().flat_map(|variant| axis.values.iter().map(move |value| (variant, value)))
            {
                let mut variant = variant.clone();
                let choice = format!("{}={value}", axis.name);
                axis.apply(value, &mut variant.inputs, registry).with_context(|| format!("--vary {choice}"))?;
                variant.values.push(value.clone());
                variant.label = format!("{} {choice}", variant.label).trim_start().into();
                longer.push(Self { folder_name: folder_name(&variant.label), ..variant });
            }
            variants = longer;
        }
        Ok(variants)
    }
}

/// The label itself where that is safe. Otherwise what is safe of it, and a hash to keep it distinct.
fn folder_name(label: &str) -> String {
    let plain = label.replace(' ', ",");
    let safe: String = plain
        .chars()
        .map(|c| if c.is_ascii_alphanumeric() || "=,._+-".contains(c) { c } else { '_' })
        .take(120)
        .collect();
    if safe == plain { safe } else { format!("{safe}-{:08x}", stable_hash(label.bytes().map(u32::from)) as u32) }
}
