//! Which modules LoRA adapts or trains whole, and what it has adapted in a model.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::names::{ALL_LINEAR, adapter_key, bare};
use crate::params::ParamId;

#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f64,
    /// Suffixes of module names, as in peft. `all-linear` selects every linear layer but the head.
    pub targets: Vec<String>,
    /// Whether the targets cover routed experts, their routers, and MLA's `kv_b_proj`.
    pub adapts_experts: bool,
    /// Suffixes of the names of modules that are trained whole, as in peft.
    pub modules_to_save: Vec<String>,
    /// The modules of a stored adapter, by their [`adapter_key`]. They take the place of the fields above that select
    /// and size adapters.
    pub stored_modules: Option<BTreeMap<String, AdapterSize>>,
    /// The seed for initializing the adapters.
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdapterSize {
    pub rank: usize,
    pub alpha: f64,
}

impl AdapterSize {
    pub(crate) fn scale(self) -> f32 {
        (self.alpha / self.rank as f64) as f32
    }

    /// Returns the size of one adapter that can hold `count` adapters of this size, as peft gives a fused matrix.
    pub(crate) fn fused(self, count: usize) -> Self {
        Self { rank: count * self.rank, alpha: count as f64 * self.alpha }
    }
}

/// Which targets can select a module.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Coverage {
    AnyTarget,
    /// Any target, if the adapter [covers experts](Lora::adapts_experts).
    WithExperts,
    /// Only its name, and not `all-linear`.
    ByName,
}

/// A module that can have an adapter.
pub(crate) struct Adaptable {
    /// Its name in transformers, followed by any others that a target may use.
    pub names: Vec<String>,
    pub coverage: Coverage,
    /// The number of projections that it fuses.
    pub projections: usize,
}

impl Adaptable {
    fn is_selected_by(&self, target: &str, lora: &Lora) -> bool {
        match self.coverage {
            Coverage::WithExperts if !lora.adapts_experts => false,
            coverage if target == ALL_LINEAR => coverage != Coverage::ByName,
            _ => self.names.iter().any(|name| is_named(name, target)),
        }
    }
}

/// A module that has an adapter.
#[derive(Clone)]
pub(crate) struct AdaptedModule {
    pub name: String,
    /// The name under which peft's `target_parameters` selects it, if it is no linear layer in transformers.
    pub parameter: Option<String>,
    pub size: AdapterSize,
    /// The number of experts, each of which has its own adapter. It is 1 for a linear layer.
    pub experts: usize,
    /// Whether the weight is stored as `[inputs, outputs]`.
    pub inputs_first: bool,
    pub a: ParamId,
    /// Each of the module's weights, with its `B` matrix. A gate and an up projection share their `A`.
    pub weights_and_b: Vec<[ParamId; 2]>,
}

impl Lora {
    /// An adapter on every module that the `targets` select, with nothing trained whole.
    pub fn new(rank: usize, alpha: f64, targets: Vec<String>, seed: u64) -> Self {
        Self { rank, alpha, targets, adapts_experts: true, modules_to_save: Vec::new(), stored_modules: None, seed }
    }

    pub(crate) fn default_size(&self) -> AdapterSize {
        AdapterSize { rank: self.rank, alpha: self.alpha }
    }

    /// Returns the size of the module's adapter, if it has one.
    pub(crate) fn size_for(&self, module: &Adaptable) -> Option<AdapterSize> {
        let name = &module.names[0];
        if let Some(stored) = &self.stored_modules {
            return stored.get(&adapter_key(name)).copied();
        }
        let is_selected = self.targets.iter().any(|target| module.is_selected_by(target, self));
        let is_trained_whole = self.saves(&format!("{name}.weight"));
        (is_selected && !is_trained_whole).then(|| self.default_size().fused(module.projections))
    }

    /// Whether a parameter is inside one of the `modules_to_save`.
    pub(crate) fn saves(&self, parameter: &str) -> bool {
        self.saved_module(parameter).is_some()
    }

    /// Returns the full name of the outermost of the `modules_to_save` that contains a parameter.
    pub(crate) fn saved_module<'a>(&self, parameter: &'a str) -> Option<&'a str> {
        modules_around(parameter).find(|module| self.modules_to_save.iter().any(|suffix| is_named(module, suffix)))
    }

    /// Checks that each target and each module to save is in the model. `lm_head` is excused in a model without one,
    /// since a critic has the actor's settings.
    pub(crate) fn check_names(
        &self,
        modules: &[Adaptable],
        parameters: &[&str],
        has_language_head: bool,
    ) -> Result<()> {
        if self.stored_modules.is_some() {
            return Ok(());
        }
        let is_checked = |name: &&String| has_language_head || *name != "lm_head";
        let mut known = Vec::new();
        for module in modules.iter().filter(|module| self.adapts_experts || module.coverage != Coverage::WithExperts) {
            let last = module.names[0].rsplit('.').next().unwrap_or_default();
            if !known.contains(&last) {
                known.push(last);
            }
        }
        for target in self.targets.iter().filter(is_checked) {
            ensure!(
                modules.iter().any(|module| module.is_selected_by(target, self)),
                "the LoRA target module `{target}` is not in this model; use all-linear, or {}",
                known.join(", ")
            );
        }
        for suffix in self.modules_to_save.iter().filter(is_checked) {
            ensure!(
                parameters.iter().any(|parameter| is_inside(parameter, suffix)),
                "the module to save `{suffix}` is not in this model; name one such as lm_head or embed_tokens"
            );
        }
        Ok(())
    }
}

/// Whether `suffix` names a module or a parameter, as in peft.
pub(crate) fn is_named(name: &str, suffix: &str) -> bool {
    // The prefix of a name depends on the model class that peft was used with.
    bare(name) == bare(suffix) || name.strip_suffix(suffix).is_some_and(|rest| rest.ends_with('.'))
}

/// Whether `suffix` names a module that contains the parameter.
pub(crate) fn is_inside(parameter: &str, suffix: &str) -> bool {
    modules_around(parameter).any(|module| is_named(module, suffix))
}

fn modules_around(parameter: &str) -> impl Iterator<Item = &str> {
    parameter.match_indices('.').map(|(end, _)| &parameter[..end])
}
