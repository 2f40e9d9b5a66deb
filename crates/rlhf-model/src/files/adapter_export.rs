//! The names and the config under which peft loads an exported adapter.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::arch::builder::Head;
use crate::arch::config::ModelConfig;
use crate::arch::lora::{AdaptedModule, Lora};
use crate::names::{ADAPTER_PREFIX, EXPERT_ADAPTERS};

pub(super) struct PeftNames<'a> {
    modules: &'a [AdaptedModule],
    /// Whether the class that peft loads has no `language_model` around the decoder.
    is_text_only: bool,
    /// Whether the last part of a module's name would select other modules too, such as a vision tower's or experts.
    needs_full_names: bool,
}

impl<'a> PeftNames<'a> {
    pub fn new(config: &ModelConfig, head: Head, modules: &'a [AdaptedModule]) -> Self {
        // For `CAUSAL_LM`, peft loads only the language model of these Qwens, and ignores tensors with other names.
        let is_qwen = ["qwen3_5", "qwen4"].iter().any(|start| config.model_type().starts_with(start));
        let needs_full_names = config.family.has_vision() || config.routers > 0;
        Self { modules, is_text_only: head == Head::Language && is_qwen, needs_full_names }
    }

    fn module(&self, name: &str) -> String {
        if self.is_text_only { name.replace("language_model.", "") } else { name.into() }
    }

    /// Returns the name of a trainable tensor in the adapter's file.
    pub fn tensor(&self, name: &str) -> String {
        // peft wraps the experts' module once for each adapted parameter, so the first is inside the second.
        let [gate_up, down] = EXPERT_ADAPTERS;
        let is_wrapped_again = name
            .split_once(gate_up)
            .is_some_and(|(layer, _)| self.modules.iter().any(|module| module.name == format!("{layer}{down}")));
        let name = name.replace(gate_up, if is_wrapped_again { "experts.base_layer" } else { "experts" });
        format!("{ADAPTER_PREFIX}{}", self.module(&name.replace(&format!(".{down}"), ".experts")))
    }
}

/// Returns the contents of `adapter_config.json`. `base` names the model that the adapter applies to, and `trained`
/// holds the names of the adapter's parameters.
pub(super) fn adapter_config(lora: &Lora, names: &PeftNames, trained: &[&str], head: Head, base: &str) -> Value {
    // The modules of a stored adapter, or those that a dotted target selects, may be only some of those with a name.
    let is_selective = lora.stored_modules.is_some() || lora.targets.iter().any(|target| target.contains('.'));
    let mut target_modules = BTreeSet::new();
    let mut target_parameters = BTreeSet::new();
    let mut rank_pattern = Map::new();
    let mut alpha_pattern = Map::new();
    for module in names.modules {
        let name = names.module(module.parameter.as_ref().unwrap_or(&module.name));
        if module.size != lora.default_size() {
            rank_pattern.insert(regex::escape(&name), module.size.rank.into());
            alpha_pattern.insert(regex::escape(&name), module.size.alpha.into());
        }
        if module.parameter.is_some() {
            target_parameters.insert(name);
        } else if names.needs_full_names || is_selective {
            target_modules.insert(name);
        } else {
            target_modules.extend(name.rsplit('.').next().map(String::from));
        }
    }

    let hub_name = base.trim_start_matches("hf://");
    let (base, revision) = match hub_name.split_once('@') {
        Some((name, revision)) if Path::new(base).is_relative() => (name, Some(revision)),
        _ => (hub_name, None),
    };
    let task = match head {
        Head::Language => "CAUSAL_LM",
        Head::Score => "SEQ_CLS",
        _ => "TOKEN_CLS",
    };
    let mut config = json!({
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "target_modules": target_modules,
        "fan_in_fan_out": names.modules.iter().any(|module| module.inputs_first),
        "bias": "none",
    });
    // Older versions of peft reject some of these fields, so they are written only where they are needed.
    if !target_parameters.is_empty() {
        config["target_parameters"] = json!(target_parameters);
    }
    if !rank_pattern.is_empty() {
        config["rank_pattern"] = rank_pattern.into();
        config["alpha_pattern"] = alpha_pattern.into();
    }
    // These are full names, since a short one such as `norm` would also select a vision tower's modules.
    let saved = trained.iter().filter_map(|parameter| lora.saved_module(parameter));
    let modules_to_save = BTreeSet::from_iter(saved.map(|module| names.module(module)));
    if !modules_to_save.is_empty() {
        config["modules_to_save"] = json!(modules_to_save);
    }
    config
}
