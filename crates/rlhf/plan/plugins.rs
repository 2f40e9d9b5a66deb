//! Starts the plugins that a run uses, and writes what was resolved back into its settings.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rlhf_core::Needs;
use rlhf_host::{Descriptor, Instance, Kind, Origin, Registry, Spec};
use rlhf_settings::{BypassLoss, Config};
use rlhf_track::secrets::Secrets;
use rlhf_train::ppo::{Algorithm, Distillation, KlTerm};
use serde_json::{Value, json};

pub fn start_algorithm(config: &mut Config, registry: &Registry) -> Result<Algorithm> {
    let switches = config.settings.algorithm.clone();
    let is_in_reserve = config.settings.guard.rollback && !switches.kl_in_loss && !switches.kl_in_reward;
    if is_in_reserve {
        // The guard needs a KL to watch and to pull back with. Until a rollback it weighs nothing.
        config.set_aside(&["plugins.kl_control"], "there is no KL in the loss until a rollback (algorithm.kl_in_loss)");
        let control = config.settings.plugins.slot("kl_control")?;
        (control.specs, control.params) = (vec!["fixed_kl:kl_coef=0".parse()?], Vec::new());
    }
    if switches.bypass && switches.bypass_loss == BypassLoss::Reinforce {
        config.set_aside(&["plugins.policy_loss"], "the loss is REINFORCE's (algorithm.bypass_loss)");
        let loss = config.settings.plugins.slot("policy_loss")?;
        (loss.specs, loss.params) = (vec!["gpg".parse()?], Vec::new());
    }
    Ok(Algorithm {
        advantage: start_one(config, registry, "advantage")?,
        policy_loss: start_one(config, registry, "policy_loss")?,
        kl_in_loss: start_kl(config, registry, switches.kl_in_loss || is_in_reserve, "kl", "loss")?,
        kl_in_reward: start_kl(config, registry, switches.kl_in_reward, "reward_kl", "reward")?,
        distillation: config
            .settings
            .teacher
            .path
            .is_some()
            .then(|| start_distillation(config, registry))
            .transpose()?,
    })
}

fn start_distillation(config: &mut Config, registry: &Registry) -> Result<Distillation> {
    let teacher = config.settings.teacher.clone();
    let estimator = start_one(config, registry, "teacher_kl")?;
    let policy_loss = teacher.use_policy_gradient.then(|| start_one(config, registry, "teacher_loss")).transpose()?;
    ensure!(
        policy_loss.is_some() || estimator.descriptor().name != "kl",
        "the gradient of k1 does not depend on the teacher; set teacher.use_policy_gradient=true, or choose k3"
    );
    ensure!(
        policy_loss
            .as_ref()
            .is_none_or(|loss| [Needs::MINI_BATCH, Needs::REFERENCE].iter().all(|&it| !loss.descriptor().needs(it))),
        "plugins.teacher_loss gets neither a look at the whole mini-batch nor the reference; choose another"
    );
    Ok(Distillation { estimator, policy_loss, max_clamp: teacher.max_clamp.map_or(f32::INFINITY, |most| most as f32) })
}

fn start_kl(config: &mut Config, registry: &Registry, is_on: bool, slot: &str, place: &str) -> Result<Option<KlTerm>> {
    let control = format!("{slot}_control");
    if !is_on {
        let reason = format!("there is no KL in the {place} (algorithm.kl_in_{place})");
        config.set_aside(&[&format!("plugins.{slot}"), &format!("plugins.{control}")], &reason);
        return Ok(None);
    }
    Ok(Some(KlTerm { estimator: start_one(config, registry, slot)?, control: start_one(config, registry, &control)? }))
}

pub fn start_one(config: &mut Config, registry: &Registry, key: &str) -> Result<Instance> {
    start_all(config, registry, key)?.pop().with_context(|| format!("plugins.{key} names no plugin"))
}

pub fn start_all(config: &mut Config, registry: &Registry, key: &str) -> Result<Vec<Instance>> {
    let slot = config.settings.plugins.slot(key)?.clone();
    if let Some(param) = slot.params.first().filter(|_| slot.specs.len() != 1) {
        anyhow::bail!("plugins.{key}.{} is set, but plugins.{key} names no plugin, or several", param.name);
    }
    let mut instances = Vec::new();
    let mut resolved = Vec::new();
    for spec in slot.specs {
        let descriptor =
            registry.find(&spec, Some(slot.kind)).with_context(|| format!("plugins.{key}={spec} is not valid"))?;
        let mut params = spec.params;
        for param in &slot.params {
            match &param.verl_key {
                Some(verl_key) if !descriptor.has_param(&param.name) => {
                    // One key may stand for several parameters.
                    if !slot.params.iter().any(|it| it.verl_key == param.verl_key && descriptor.has_param(&it.name)) {
                        config.report(&format!("the plugin `{}` has no such parameter", descriptor.name), verl_key);
                    }
                }
                _ => params.push((param.name.clone(), param.value.clone())),
            }
        }
        let given = Spec { name: Some(descriptor.name.clone()), params: params.clone(), ..Spec::default() };
        config.secrets.hide_from_console(&format!("plugins.{key}"), given.to_string().into());
        let instance = start(&descriptor, &params, config.settings.reward.timeout)?;
        let path = spec.path.map(std::path::absolute).transpose()?;
        resolved.push(Spec { kind: None, path, name: Some(descriptor.name), params: instance.params() });
        instances.push(instance);
    }
    let slot = config.settings.plugins.slot(key)?;
    (slot.specs, slot.params) = (resolved, Vec::new());
    Ok(instances)
}

/// `timeout` is `reward.timeout`, the time for one response.
fn start(plugin: &Descriptor, params: &[(String, String)], timeout: f64) -> Result<Instance> {
    let (seconds, setting) = match plugin.kind {
        Kind::Reward | Kind::Shaper => (timeout, "reward.timeout"),
        _ => (10.0 * timeout, "ten times reward.timeout"),
    };
    let mut instance = Instance::create(plugin, params)?;
    instance.limit_calls(Duration::from_secs_f64(seconds), setting)?;
    Ok(instance)
}

/// One line on what fills a slot, and where it was found.
pub fn describe(slot: &str, instance: &Instance) -> String {
    let plugin = instance.descriptor();
    let spec = Spec { name: Some(plugin.name.clone()), params: instance.params(), ..Spec::default() };
    format!("{slot}: {spec} ({})", plugin.origin)
}

/// What a run's `plugins.json` holds for one plugin.
pub fn record(slot: &str, instance: &Instance, secrets: &Secrets) -> Value {
    let plugin = instance.descriptor();
    let sha256 = if let Origin::File { sha256, .. } = &plugin.origin { Some(sha256) } else { None };
    json!({
        "slot": slot,
        "kind": plugin.kind.name(),
        "name": plugin.name,
        "version": plugin.version,
        "params": instance.params().iter().map(|(name, value)| (name, secrets.masked_param(name, value))).collect::<Value>(),
        "origin": plugin.origin.to_string(),
        "sha256": sha256,
    })
}
