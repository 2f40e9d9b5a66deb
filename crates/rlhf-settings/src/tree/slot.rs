//! The settings that name plugins: `plugins.advantage=gae:lam=0.95`, or one parameter, `plugins.advantage.lam=0.95`.

use anyhow::{Context, Result};
use rlhf_host::{Kind, Spec};
use serde_json::Value;

use crate::value::{Entry, Section, Setting, text};

#[derive(Clone, Debug)]
pub struct Slot {
    /// After `plugins.`
    pub key: &'static str,
    pub kind: Kind,
    about: &'static str,
    /// At most one, except for rewards, shapers and strategies.
    pub specs: Vec<Spec>,
    /// Parameters that were set on their own, in order. They win over the spec's.
    pub params: Vec<Param>,
}

#[derive(Clone, Debug)]
pub struct Param {
    pub name: String,
    pub value: String,
    /// The verl key that set it. verl has such keys whichever plugin is used, so the plugin may lack the parameter.
    pub verl_key: Option<String>,
}

impl Slot {
    /// A new spec replaces the earlier ones, but naming the same plugin again keeps its parameters.
    pub(crate) fn fill(&mut self, mut specs: Vec<Spec>) {
        if let ([old], [new]) = (self.specs.as_slice(), specs.as_mut_slice()) {
            self.params.retain(|param| new.params.iter().all(|(name, _)| *name != param.name));
            if old.name.is_some() && old.name == new.name {
                new.params.splice(0..0, old.params.clone());
            }
        }
        self.specs = specs;
    }
}

#[derive(Clone, Debug)]
pub struct Plugins(Vec<Slot>);

impl Default for Plugins {
    fn default() -> Self {
        let slot = |key, kind, default: Option<&str>, about| {
            let specs = default.map(|name| Spec { name: Some(name.into()), ..Spec::default() }).into_iter().collect();
            Slot { key, kind, about, specs, params: Vec::new() }
        };
        Self(vec![
            slot(
                "reward",
                Kind::Reward,
                None,
                "Score every row, and are added up. If no reward is named, a row's `data_source` picks one.",
            ),
            slot("shapers", Kind::Shaper, None, "Change the rewards, one after another."),
            slot("advantage", Kind::Advantage, Some("gae"), "The advantage estimator."),
            slot("policy_loss", Kind::PolicyLoss, Some("vanilla"), "The actor's objective."),
            slot(
                "preference_loss",
                Kind::PreferenceLoss,
                Some("dpo"),
                "The loss of `rlhf dpo`; for `rlhf reward` it is `bradley_terry`.",
            ),
            slot("kl", Kind::Kl, Some("low_var_kl"), "Estimates the KL in the loss."),
            slot("kl_control", Kind::KlControl, Some("fixed_kl"), "Sets the coefficient of the KL in the loss."),
            slot("reward_kl", Kind::Kl, Some("kl"), "Estimates the KL in the reward."),
            slot(
                "reward_kl_control",
                Kind::KlControl,
                Some("fixed_kl"),
                "Sets the coefficient of the KL in the reward.",
            ),
            slot("teacher_kl", Kind::Kl, Some("low_var_kl"), "Estimates the KL to a teacher, in `rlhf train`."),
            slot("teacher_loss", Kind::PolicyLoss, Some("vanilla"), "The loss of `teacher.use_policy_gradient`."),
            slot(
                "parallel",
                Kind::Parallel,
                None,
                "Refine how several ranks share the run, one after another. `ddp` always comes first.",
            ),
        ])
    }
}

impl Plugins {
    pub fn slot(&mut self, key: &str) -> Result<&mut Slot> {
        self.0.iter_mut().find(|slot| slot.key == key).with_context(|| format!("there is no plugin slot `{key}`"))
    }

    pub fn takes_several(kind: Kind) -> bool {
        matches!(kind, Kind::Shaper | Kind::Reward | Kind::Parallel)
    }

    /// The slots that `--plugin` fills with a plugin of this kind.
    pub fn keys_for(kind: Kind) -> &'static [&'static str] {
        match kind {
            Kind::Reward => &["reward"],
            Kind::Shaper => &["shapers"],
            Kind::Advantage => &["advantage"],
            Kind::PolicyLoss => &["policy_loss"],
            Kind::PreferenceLoss => &["preference_loss"],
            Kind::Kl => &["kl"],
            Kind::KlControl => &["kl_control", "reward_kl_control"],
            Kind::Parallel => &["parallel"],
        }
    }

    /// As [`Section::set`], for a value that may have come from one of verl's keys.
    pub(crate) fn set_from(&mut self, key: &str, value: &Value, verl_key: Option<&str>) -> Result<bool> {
        let (key, param) = key.split_once('.').map_or((key, None), |(key, param)| (key, Some(param)));
        let Ok(slot) = self.slot(key) else { return Ok(false) };
        match param {
            Some(_) if slot.kind == Kind::Shaper || slot.specs.len() > 1 => {
                anyhow::bail!("give each plugin's parameters with it, as in NAME:key=value")
            }
            Some(_) if value.is_null() && verl_key.is_some() => {}
            Some(name) => {
                slot.params.push(Param { name: name.into(), value: text(value), verl_key: verl_key.map(Into::into) })
            }
            None => {
                let specs = if Self::takes_several(slot.kind) { Vec::read(value)? } else { vec![String::read(value)?] };
                slot.fill(specs.iter().map(|spec| spec.parse()).collect::<Result<_>>()?);
            }
        }
        Ok(true)
    }
}

impl Section for Plugins {
    fn set(&mut self, key: &str, value: &Value) -> Result<bool> {
        self.set_from(key, value, None)
    }

    fn entries(&self) -> Vec<Entry> {
        let entry = |slot: &Slot| {
            let mut specs = slot.specs.iter().map(Spec::to_string);
            let value = if Self::takes_several(slot.kind) { specs.collect() } else { specs.next().into() };
            Entry { key: slot.key.into(), value, about: slot.about }
        };
        self.0.iter().map(entry).collect()
    }
}
