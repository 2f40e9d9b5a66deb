//! Starts a run's plugins, and writes their final names and parameters back into the settings.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rlhf_core::Needs;
use rlhf_host::{Descriptor, Instance, Kind, PluginSpec, Registry};
use rlhf_settings::{BypassLoss, DraftSettings, Objective, Slot};
use rlhf_train::ppo::{Distillation, KlTerm, PpoAlgorithm};

use crate::plugins::ObjectivePlugins;

/// The default `rollout.n` for an estimator that compares the responses to a prompt.
const DEFAULT_GROUP_SIZE: usize = 8;

pub fn start_objective(draft: &mut DraftSettings, registry: &Registry) -> Result<ObjectivePlugins> {
    let objective = draft.settings.objective;
    ensure!(
        matches!(objective, Objective::Reward | Objective::Dpo) || !draft.is_given("plugins.preference_loss"),
        "a preference loss is for `rlhf dpo` or `rlhf reward`, not `rlhf {}`",
        objective.command()
    );
    if objective != Objective::Ppo {
        // The `algorithm.*` settings apply only to PPO. They are reset so that they have no effect on other objectives.
        draft.settings.algorithm = Default::default();
    }
    match objective {
        Objective::Ppo => Ok(ObjectivePlugins::Ppo(start_ppo(draft, registry)?.into())),
        Objective::Sft => Ok(ObjectivePlugins::Sft),
        Objective::Reward | Objective::Dpo => {
            Ok(ObjectivePlugins::Preference(start_preference_loss(draft, registry)?.into()))
        }
        Objective::Distill => {
            ensure!(draft.settings.teacher.path.is_some(), "`rlhf distill` needs a teacher; set teacher.path");
            Ok(ObjectivePlugins::Distill)
        }
    }
}

fn start_ppo(draft: &mut DraftSettings, registry: &Registry) -> Result<PpoAlgorithm> {
    let switches = draft.settings.algorithm.clone();
    let has_kl_in_loss = draft.settings.has_kl_in_loss();
    if has_kl_in_loss && !switches.kl_in_loss {
        // The KL term exists only for the guard, and its coefficient is 0 until a rollback.
        let reason = "there is no KL in the loss until a rollback (algorithm.kl_in_loss)";
        override_slot(draft, "kl_control", "fixed_kl:kl_coef=0", reason)?;
    }
    if switches.bypass && switches.bypass_loss == BypassLoss::Reinforce {
        override_slot(draft, "policy_loss", "gpg", "the loss is REINFORCE's (algorithm.bypass_loss)")?;
    }
    let has_teacher = draft.settings.teacher.path.is_some();
    let algorithm = PpoAlgorithm {
        advantage: start_one(draft, registry, "advantage")?,
        policy_loss: start_one(draft, registry, "policy_loss")?,
        kl_in_loss: has_kl_in_loss.then(|| start_kl_term(draft, registry, "kl")).transpose()?,
        kl_in_reward: switches.kl_in_reward.then(|| start_kl_term(draft, registry, "reward_kl")).transpose()?,
        distillation: has_teacher.then(|| start_distillation(draft, registry)).transpose()?,
    };
    if algorithm.advantage_needs(Needs::GROUPS) && !draft.is_given("rollout.n") && !draft.is_demo {
        draft.settings.rollout.n = DEFAULT_GROUP_SIZE;
    }
    Ok(algorithm)
}

/// Fills a slot with `plugin`, whatever the user gave for it.
fn override_slot(draft: &mut DraftSettings, slot: &str, plugin: &str, reason: &str) -> Result<()> {
    draft.mark_unused(&[&format!("plugins.{slot}")], reason);
    draft.settings.plugins.slot(slot)?.replace(vec![plugin.parse()?]);
    Ok(())
}

fn start_kl_term(draft: &mut DraftSettings, registry: &Registry, slot: &str) -> Result<KlTerm> {
    Ok(KlTerm {
        estimator: start_one(draft, registry, slot)?,
        control: start_one(draft, registry, &format!("{slot}_control"))?,
    })
}

fn start_distillation(draft: &mut DraftSettings, registry: &Registry) -> Result<Distillation> {
    let teacher = draft.settings.teacher.clone();
    let estimator = start_one(draft, registry, "teacher_kl")?;
    let policy_loss = teacher.use_policy_gradient.then(|| start_one(draft, registry, "teacher_loss")).transpose()?;
    match policy_loss.as_ref().map(Instance::descriptor) {
        None => ensure!(
            estimator.descriptor().name != "kl",
            "the gradient of k1 does not depend on the teacher; set teacher.use_policy_gradient=true, or choose k3"
        ),
        Some(loss) => ensure!(
            !loss.needs(Needs::MINI_BATCH) && !loss.needs(Needs::REFERENCE),
            "plugins.teacher_loss cannot be a loss that needs the whole mini-batch or the reference policy; choose \
             another"
        ),
    }
    let max_clamp = teacher.max_clamp.map_or(f32::INFINITY, |limit| limit as f32);
    Ok(Distillation { estimator, policy_loss, max_clamp })
}

fn start_preference_loss(draft: &mut DraftSettings, registry: &Registry) -> Result<Instance> {
    let loss = start_one(draft, registry, "preference_loss")?;
    let plugin = loss.descriptor();
    let intended = if plugin.needs(Needs::SCORES) { Objective::Reward } else { Objective::Dpo };
    ensure!(
        intended == draft.settings.objective,
        "the loss `{}` is for `rlhf {}`; choose another",
        plugin.name,
        intended.command()
    );
    ensure!(
        intended == Objective::Dpo || !plugin.needs(Needs::REFERENCE),
        "the loss `{}` needs a reference policy, and `rlhf reward` has none; choose another",
        plugin.name
    );
    Ok(loss)
}

fn start_one(draft: &mut DraftSettings, registry: &Registry, key: &str) -> Result<Instance> {
    start_all(draft, registry, key)?.pop().with_context(|| format!("plugins.{key} names no plugin"))
}

/// Starts every plugin in the slot `plugins.KEY`.
pub fn start_all(draft: &mut DraftSettings, registry: &Registry, key: &str) -> Result<Vec<Instance>> {
    let slot = draft.settings.plugins.slot(key)?.clone();
    if slot.specs.len() != 1
        && let Some(param) = slot.params.first()
    {
        bail!("plugins.{key}.{} is set, but plugins.{key} names no plugin, or several", param.name);
    }
    let mut instances = Vec::new();
    let mut resolved = Vec::new();
    for spec in &slot.specs {
        let plugin =
            registry.find(spec, Some(slot.kind)).with_context(|| format!("plugins.{key}={spec} is not valid"))?;
        let params = [spec.params.clone(), separate_params(&slot, &plugin, draft)].concat();
        let as_given = PluginSpec { name: Some(plugin.name.clone()), params: params.clone(), ..PluginSpec::default() };
        draft.secrets.hide_from_console(&format!("plugins.{key}"), as_given.to_string().into());

        let instance = start(&plugin, &params, draft.settings.reward.timeout)?;
        let path = spec.path.as_ref().map(std::path::absolute).transpose()?;
        resolved.push(PluginSpec { kind: None, path, name: Some(plugin.name), params: instance.params() });
        instances.push(instance);
    }
    draft.settings.plugins.slot(key)?.replace(resolved);
    Ok(instances)
}

/// Returns the parameters that were set by keys of their own. A verl key for a parameter that the plugin lacks is
/// reported and left out, since verl accepts such keys with any estimator or loss.
fn separate_params(slot: &Slot, plugin: &Descriptor, draft: &mut DraftSettings) -> Vec<(String, String)> {
    let mut params = Vec::new();
    for param in &slot.params {
        match &param.verl_key {
            Some(verl_key) if !plugin.has_param(&param.name) => {
                let sets_another =
                    slot.params.iter().any(|other| other.verl_key == param.verl_key && plugin.has_param(&other.name));
                if !sets_another {
                    draft.report_no_effect(&format!("the plugin `{}` has no such parameter", plugin.name), verl_key);
                }
            }
            _ => params.push((param.name.clone(), param.value.clone())),
        }
    }
    params
}

fn start(plugin: &Descriptor, params: &[(String, String)], reward_timeout: f64) -> Result<Instance> {
    let mut instance = Instance::create(plugin, params)?;
    if matches!(plugin.kind, Kind::Reward | Kind::Shaper) {
        instance.set_timeout(Duration::from_secs_f64(reward_timeout), "reward.timeout")?;
    } else {
        instance.set_timeout(Duration::from_secs_f64(10.0 * reward_timeout), "ten times reward.timeout")?;
    }
    Ok(instance)
}
