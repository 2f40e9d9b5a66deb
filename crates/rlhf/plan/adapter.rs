//! The settings that follow from starting at a stored LoRA adapter.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rlhf_data::{NamedModel, expand_home, sha256, sha256_of_file};
use rlhf_model::StoredAdapter;
use rlhf_settings::{Config, Settings};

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
    let model = &mut config.settings.model;
    let lora = adapter.lora;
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

/// The model that `name` names, or if it is an adapter's folder, that adapter and its base.
pub fn locate_with_adapter(name: &str) -> Result<(NamedModel, Option<StoredAdapter>)> {
    let folder = PathBuf::from(expand_home(name));
    let adapter = StoredAdapter::is_in(&folder).then(|| StoredAdapter::open(&folder)).transpose()?;
    Ok((NamedModel::locate(&adapter.as_ref().map_or(Ok(name.into()), base_of)?)?, adapter))
}

/// Of a model's files, and those of any adapter on it.
pub fn fingerprint(base: &NamedModel, adapter: Option<&StoredAdapter>) -> Result<String> {
    let Some(adapter) = adapter else { return base.fingerprint() };
    let hashes = adapter.files().into_iter().map(|file| sha256_of_file(&file)).chain([base.fingerprint()]);
    Ok(sha256(hashes.collect::<Result<String>>()?))
}

/// An adapter learns best at about ten times the rate of all the weights.
pub fn raise_lora_rates(config: &mut Config) {
    let [sets_actor, sets_critic] = ["actor.lr", "critic.lr"].map(|key| config.is_given(key) || config.is_demo);
    let Settings { model, actor, critic, .. } = &mut config.settings;
    // By way of its decimal spelling, so that 1e-6 becomes 1e-5 exactly.
    let tenfold = |rate: f64| format!("{:.6e}", 10.0 * rate).parse().unwrap_or(rate);
    if model.lora_rank > 0 && !sets_actor {
        actor.learning.lr = tenfold(actor.learning.lr);
    }
    if critic.lora_rank.unwrap_or(model.lora_rank) > 0 && !sets_critic {
        critic.learning.lr = tenfold(critic.learning.lr);
    }
}

fn base_of(adapter: &StoredAdapter) -> Result<String> {
    let folder = adapter.folder.display();
    let advice = format!("set model.path to its base, and {ADAPTER}={folder}");
    let base = adapter.base.clone().with_context(|| format!("the adapter {folder} names no base model; {advice}"))?;
    let path = Path::new(&base);
    ensure!(path.is_relative() || path.exists(), "the adapter {folder} is for {base}, which does not exist; {advice}");
    Ok(base)
}
