//! The names of files, tensors and config fields in stored models and adapters, which readers and writers share.

/// The weight of the language-model head.
pub(crate) const LANGUAGE_HEAD: &str = "lm_head.weight";
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const ADAPTER_FILE: &str = "adapter_model.safetensors";
/// The prefix that peft adds to each tensor's name.
pub(crate) const ADAPTER_PREFIX: &str = "base_model.model.";
/// The key in an adapter's safetensors metadata that names the quantization of the base that it was trained on.
pub(crate) const BASE_QUANTIZATION: &str = "base_quantization";
/// The file next to a reward model's adapter that holds the fields of `config.json` that training has set.
pub(crate) const REWARD_FIELDS: &str = "reward_config.json";
/// The field of a reward model's `config.json` that records the format of its training data.
pub(crate) const TRAINED_ON: &str = "rlhf_trained_on";

/// The LoRA target that selects every linear layer but the head.
pub(crate) const ALL_LINEAR: &str = "all-linear";
/// The names of the two LoRA modules of a layer's experts, relative to that layer. The first is also used for experts
/// without a gate.
pub(crate) const EXPERT_ADAPTERS: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

/// Returns the name of an adapter's module or tensor in a form that does not depend on the class or on the version of
/// transformers that it was trained with.
pub(crate) fn adapter_key(name: &str) -> String {
    let mut key = format!("{}.", bare(name));
    for [old, new] in [
        [".block_sparse_moe.", ".mlp."],
        [".router.layer.", ".router."],
        [".w1.", ".gate_proj."],
        [".w3.", ".up_proj."],
        [".w2.", ".down_proj."],
    ] {
        key = key.replace(old, new);
    }
    key.pop();
    key
}

/// Strips the wrapper modules from a tensor's name. They depend on the class that saved the model.
pub(crate) fn bare(name: &str) -> &str {
    for wrapper in ["base_model.", "model.", "transformer.", "language_model.", "backbone."] {
        if let Some(rest) = name.strip_prefix(wrapper) {
            return bare(rest);
        }
    }
    name
}
