//! The settings that name plugins: `plugins.advantage=gae:lam=0.95`, or one parameter, `plugins.advantage.lam=0.95`.

use anyhow::{Context, Result};
use rlhf_host::{Kind, PluginSpec};
use serde_json::Value;

use super::Objective;
use super::conditions::{objective_is, ppo, rewards, several_ranks, teacher};
use super::declare::{Applies, Entry, RunView, SCORING_COMMANDS, Section, Usage, only_if, usage};
use crate::value::{Setting, split_optional, text};

/// A place in a run that plugins of one kind fill, such as `plugins.advantage`.
#[derive(Clone, Debug)]
pub struct Slot {
    /// The key without the prefix `plugins.`
    pub key: &'static str,
    pub kind: Kind,
    about: &'static str,
    usage: Usage,
    /// The plugins in this slot. There is at most one, except for rewards, shapers and parallelism strategies.
    pub specs: Vec<PluginSpec>,
    /// Parameters that were set by keys of their own, in order. They override those in the spec.
    pub params: Vec<Param>,
}

#[derive(Clone, Debug)]
pub struct Param {
    pub name: String,
    pub value: String,
    /// The verl key that set it, if any. verl accepts such a key with any estimator or loss, so the plugin may lack the
    /// parameter.
    pub verl_key: Option<String>,
}

impl Slot {
    fn new(key: &'static str, kind: Kind, usage: Usage) -> Self {
        Self { key, kind, about: "", usage, specs: Vec::new(), params: Vec::new() }
    }

    fn with_default(self, plugin: &str) -> Self {
        Self { specs: vec![PluginSpec { name: Some(plugin.into()), ..PluginSpec::default() }], ..self }
    }

    fn about(self, about: &'static str) -> Self {
        Self { about, ..self }
    }

    /// Replaces the plugins and every parameter that was given for them.
    pub fn replace(&mut self, specs: Vec<PluginSpec>) {
        self.specs = specs;
        self.params.clear();
    }

    /// A new spec replaces the earlier ones, but naming the same plugin again keeps its parameters.
    pub(crate) fn fill(&mut self, mut specs: Vec<PluginSpec>) {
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
        Self(vec![
            Slot::new("reward", Kind::Reward, usage!([SCORING_COMMANDS] [ppo, rewards] [])).about(
                "Reward plugins, which score every row and are summed. If no reward is named, each row's `data_source` \
                 picks one.",
            ),
            Slot::new("shapers", Kind::Shaper, usage!([] [ppo] []))
                .about("Reward shapers, which are applied in order."),
            Slot::new("advantage", Kind::Advantage, usage!([] [ppo] []))
                .with_default("gae")
                .about("The advantage estimator."),
            Slot::new("policy_loss", Kind::PolicyLoss, usage!([] [ppo] []))
                .with_default("vanilla")
                .about("The policy loss."),
            Slot::new("preference_loss", Kind::PreferenceLoss, usage!([] [preference_objective] []))
                .with_default("dpo")
                .about("The loss of `rlhf dpo`. For `rlhf reward` the default is `bradley_terry`."),
            Slot::new("kl", Kind::Kl, usage!([] [ppo, kl_in_loss] []))
                .with_default("low_var_kl")
                .about("The estimator of the KL in the loss."),
            Slot::new("kl_control", Kind::KlControl, usage!([] [ppo, kl_in_loss] []))
                .with_default("fixed_kl")
                .about("The controller that sets the coefficient of the KL in the loss."),
            Slot::new("reward_kl", Kind::Kl, usage!([] [ppo, kl_in_reward] []))
                .with_default("kl")
                .about("The estimator of the KL in the reward."),
            Slot::new("reward_kl_control", Kind::KlControl, usage!([] [ppo, kl_in_reward] []))
                .with_default("fixed_kl")
                .about("The controller that sets the coefficient of the KL in the reward."),
            Slot::new("teacher_kl", Kind::Kl, usage!([] [ppo, teacher] []))
                .with_default("low_var_kl")
                .about("The estimator of the KL to the teacher, in `rlhf train`."),
            Slot::new("teacher_loss", Kind::PolicyLoss, usage!([] [ppo, teacher, teacher_policy_gradient] []))
                .with_default("vanilla")
                .about("The policy loss for `teacher.use_policy_gradient`."),
            Slot::new("curriculum", Kind::Curriculum, usage!([] [ppo] [])).about(
                "A curriculum, which picks each step's rows and may replay episodes, such as `pass_rate` or `replay`.",
            ),
            Slot::new("parallel", Kind::Parallel, usage!([SCORING_COMMANDS][several_ranks][MayChange]))
                .about("Parallelism strategies, such as `fsdp` and `tensor_parallel`. `ddp` is always included."),
        ])
    }
}

fn preference_objective(run: &RunView) -> Applies {
    objective_is(run, &[Objective::Reward, Objective::Dpo])
}

fn kl_in_loss(run: &RunView) -> Applies {
    only_if(run.settings.has_kl_in_loss(), "there is no KL in the loss (algorithm.kl_in_loss)")
}

fn kl_in_reward(run: &RunView) -> Applies {
    only_if(run.settings.algorithm.kl_in_reward, "there is no KL in the reward (algorithm.kl_in_reward)")
}

fn teacher_policy_gradient(run: &RunView) -> Applies {
    only_if(run.settings.teacher.use_policy_gradient, "teacher.use_policy_gradient is off")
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
            Kind::Curriculum => &["curriculum"],
            Kind::Parallel => &["parallel"],
        }
    }

    /// Like [`Section::set`], but records the verl key that the value came from, if any.
    pub(crate) fn set_from(&mut self, key: &str, value: &Value, verl_key: Option<&str>) -> Result<bool> {
        let (key, param) = split_optional(key, '.');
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
                let specs = match slot.kind {
                    kind if Self::takes_several(kind) => Vec::read(value)?,
                    Kind::Curriculum if value.is_null() || value == "none" => Vec::new(),
                    _ => vec![String::read(value)?],
                };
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
            let mut specs = slot.specs.iter().map(PluginSpec::to_string);
            let value = if Self::takes_several(slot.kind) { specs.collect() } else { specs.next().into() };
            Entry { key: slot.key.into(), value, about: slot.about, usage: slot.usage.clone() }
        };
        self.0.iter().map(entry).collect()
    }
}
