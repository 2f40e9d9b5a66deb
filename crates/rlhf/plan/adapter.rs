//! The settings that follow from starting at a stored LoRA adapter.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rlhf_data::expand_home;
use rlhf_model::StoredAdapter;

use rlhf_settings::Config;

const ADAPTER: &str = "model.lora_adapter";

/// Turns a `model.path` that names an adapter into its base and `model.lora_adapter`, and takes its shape.
pub fn settle_adapter(config: &mut Config) -> Result<()> {
    if config.is_stored(ADAPTER) && !config.is_stored("model.path") {
        // The adapter that a run began with is no part of another model, such as the one that it exported.
        config.settings.model.lora_adapter = None;
    }
    let named = config.settings.model.path.as_deref().map(|path| PathBuf::from(expand_home(path)));
    let adapter = match (named.filter(|path| StoredAdapter::is_in(path)), &config.settings.model.lora_adapter) {
        (Some(folder), other) => {
            ensure!(other.is_none(), "model.path is an adapter, and {ADAPTER} names another; leave one out");
            let adapter = StoredAdapter::open(&folder)?;
            config.settings.model.path = Some(base_of(&adapter)?);
            // As ever, the reference is by default what the actor starts as.
            config.settings.reference.path.get_or_insert(adapter.folder.to_string_lossy().into());
            adapter
        }
        (None, Some(folder)) if folder.exists() => StoredAdapter::open(folder)?,
        // One that is missing is refused when the model is needed.
        (None, _) => return Ok(()),
    };
    let (model, lora) = (&mut config.settings.model, adapter.lora);
    let shapes = [
        ("model.lora_rank", std::mem::replace(&mut model.lora_rank, lora.rank) == lora.rank),
        ("model.lora_alpha", std::mem::replace(&mut model.lora_alpha, lora.alpha) == lora.alpha),
        ("model.lora_targets", std::mem::replace(&mut model.lora_targets, lora.targets) == model.lora_targets),
    ];
    model.lora_adapter = Some(adapter.folder);
    for (key, is_same) in shapes {
        config.overrule(key, !is_same, "the adapter has its own rank, alpha and targets");
    }
    Ok(())
}

pub fn base_of(adapter: &StoredAdapter) -> Result<String> {
    let folder = adapter.folder.display();
    let advice = format!("set model.path to its base, and {ADAPTER}={folder}");
    let base = adapter.base.clone().with_context(|| format!("the adapter {folder} names no base model; {advice}"))?;
    let path = Path::new(&base);
    ensure!(path.is_relative() || path.exists(), "the adapter {folder} is for {base}, which does not exist; {advice}");
    Ok(base)
}
