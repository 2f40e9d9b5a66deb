//! The plugins of a run's objective, and how any plugin is shown and recorded.

use rlhf_core::Needs;
use rlhf_host::{Instance, PluginOrigin, PluginSpec};
use rlhf_track::secrets::Secrets;
use rlhf_train::ppo::PpoAlgorithm;
use serde_json::{Value, json};

use crate::spec::Role;

pub enum ObjectivePlugins {
    Ppo(Box<PpoAlgorithm>),
    Sft,
    /// The loss of DPO or of a reward model.
    Preference(Box<Instance>),
    Distill,
}

impl ObjectivePlugins {
    pub fn ppo(&self) -> Option<&PpoAlgorithm> {
        match self {
            Self::Ppo(algorithm) => Some(algorithm),
            _ => None,
        }
    }

    pub fn estimator_needs(&self, needs: Needs) -> bool {
        self.ppo().is_some_and(|algorithm| algorithm.advantage_needs(needs))
    }

    /// Whether the objective needs a model in this role.
    pub fn needs_model(&self, role: Role) -> bool {
        match (role, self) {
            (Role::Actor, _) | (Role::Teacher, Self::Distill) => true,
            (Role::Critic, _) => self.estimator_needs(Needs::VALUES),
            (Role::Reference, Self::Ppo(algorithm)) => algorithm.needs_reference(),
            (Role::Reference, Self::Preference(loss)) => loss.descriptor().needs(Needs::REFERENCE),
            (Role::Teacher, Self::Ppo(algorithm)) => algorithm.distillation.is_some(),
            (Role::Reference | Role::Teacher, _) => false,
        }
    }

    /// Returns each plugin with the name of its slot.
    pub fn instances(&mut self) -> Vec<(&'static str, &mut Instance)> {
        match self {
            Self::Ppo(algorithm) => algorithm.plugins(),
            Self::Preference(loss) => vec![("preference_loss", loss)],
            Self::Sft | Self::Distill => Vec::new(),
        }
    }
}

/// Returns the start-up line that says which plugin fills a slot, and where it was found.
pub fn describe(slot: &str, instance: &Instance) -> String {
    let plugin = instance.descriptor();
    let spec = PluginSpec { name: Some(plugin.name.clone()), params: instance.params(), ..PluginSpec::default() };
    format!("{slot}: {spec} ({})", plugin.origin)
}

/// Returns a plugin's entry in `plugins.json`.
pub fn record(slot: &str, instance: &Instance, secrets: &Secrets) -> Value {
    let plugin = instance.descriptor();
    let sha256 = if let PluginOrigin::File { sha256, .. } = &plugin.origin { Some(sha256) } else { None };
    let params: Value =
        instance.params().iter().map(|(name, value)| (name, secrets.masked_param(name, value))).collect();
    json!({
        "slot": slot,
        "kind": plugin.kind.name(),
        "name": plugin.name,
        "version": plugin.version,
        "params": params,
        "origin": plugin.origin.to_string(),
        "sha256": sha256,
    })
}
