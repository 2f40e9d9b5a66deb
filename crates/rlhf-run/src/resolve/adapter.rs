//! The settings that follow from LoRA, and from starting at an existing adapter.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use rlhf_data::expand_home;
use rlhf_model::StoredAdapter;
use rlhf_settings::DraftSettings;

use crate::pretrained::{base_of, follow_run_folder};

/// Makes `model.path` name a whole model. A run's folder becomes the model that it trained, and an adapter's folder
/// becomes its base model with `model.lora_adapter`.
pub fn resolve_model_path(draft: &mut DraftSettings) -> Result<()> {
    if draft.is_stored("model.lora_adapter") && !draft.is_stored("model.path") {
        // The adapter that a run began with does not belong to another model, such as the one that the run exported.
        draft.settings.model.lora_adapter = None;
    }
    let model = &mut draft.settings.model;
    model.path = model.path.as_deref().map(follow_run_folder).transpose()?;

    let folder = model.path.as_deref().map(|path| PathBuf::from(expand_home(path)));
    if let Some(folder) = folder.filter(|folder| StoredAdapter::is_in(folder)) {
        ensure!(
            model.lora_adapter.is_none(),
            "model.path is an adapter, and model.lora_adapter names another; leave one out"
        );
        let adapter = StoredAdapter::open(&folder)?;
        model.path = Some(base_of(&adapter)?);
        // The default reference policy is the model that the actor starts as, which includes the adapter.
        draft.settings.reference.path.get_or_insert(adapter.folder.to_string_lossy().into());
        continue_adapter(draft, adapter);
    } else if let Some(folder) = model.lora_adapter.as_ref().filter(|folder| folder.exists()) {
        let adapter = StoredAdapter::open(folder)?;
        continue_adapter(draft, adapter);
    }
    Ok(())
}

/// An existing adapter's rank, alpha and targets override the settings.
fn continue_adapter(draft: &mut DraftSettings, adapter: StoredAdapter) {
    let lora = adapter.lora;
    let model = &mut draft.settings.model;
    let differences = [
        ("model.lora_rank", model.lora_rank != lora.rank),
        ("model.lora_alpha", model.lora_alpha != lora.alpha),
        ("model.lora_targets", model.lora_targets != lora.targets),
    ];
    model.lora_rank = lora.rank;
    model.lora_alpha = lora.alpha;
    model.lora_targets = lora.targets;
    model.lora_adapter = Some(adapter.folder);
    for (key, differs) in differences {
        draft.mark_overridden(key, differs, "the adapter has its own rank, alpha and targets");
    }
}

/// LoRA learns best at about ten times the learning rate of full fine-tuning, so its default is that much higher.
pub fn raise_lora_learning_rates(draft: &mut DraftSettings) {
    if draft.is_demo {
        return;
    }
    // Rounding through decimal text makes ten times 1e-6 exactly 1e-5.
    let tenfold = |rate: f64| format!("{:.6e}", 10.0 * rate).parse().unwrap_or(rate);
    if draft.settings.model.lora_rank > 0 && !draft.is_given("actor.lr") {
        let actor = &mut draft.settings.actor.learning;
        actor.lr = tenfold(actor.lr);
    }
    if draft.settings.critic_lora_rank() > 0 && !draft.is_given("critic.lr") {
        let critic = &mut draft.settings.critic.learning;
        critic.lr = tenfold(critic.lr);
    }
}
