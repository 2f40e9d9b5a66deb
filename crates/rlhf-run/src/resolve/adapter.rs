//! The settings that follow from LoRA, and from starting at an existing adapter.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rlhf_data::expand_home;
use rlhf_kernels::Quantization;
use rlhf_model::StoredAdapter;
use rlhf_settings::DraftSettings;
use rlhf_track::console;

use crate::folder;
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
        ensure!(
            !model.path.as_deref().is_some_and(|path| is_export_of(Path::new(&expand_home(path)), folder)),
            "model.path is a run's export, which already has model.lora_adapter merged in; leave the adapter out"
        );
        let adapter = StoredAdapter::open(folder)?;
        continue_adapter(draft, adapter);
    }
    Ok(())
}

/// Whether `model` is the export of the run whose exported adapter is `adapter`.
fn is_export_of(model: &Path, adapter: &Path) -> bool {
    let adapter = folder::resolved(adapter);
    adapter.ends_with(folder::ADAPTER)
        && adapter.parent().is_some_and(|run| folder::is_run(run) && run.join(folder::MODEL) == folder::resolved(model))
}

/// A quantization format that the user gives replaces the one in a run's stored settings.
pub fn prefer_given_quantization(draft: &mut DraftSettings) {
    if draft.settings.model.int4 && draft.settings.model.int8 {
        match (draft.is_stored("model.int4"), draft.is_stored("model.int8")) {
            (true, false) => draft.settings.model.int4 = false,
            (false, true) => draft.settings.model.int8 = false,
            _ => {}
        }
    }
}

/// An existing adapter's rank, alpha and targets override the settings. Its base is quantized as it was in training,
/// unless the settings say otherwise.
fn continue_adapter(draft: &mut DraftSettings, adapter: StoredAdapter) {
    let is_format_set = ["model.int4", "model.int8"].iter().any(|key| draft.is_given(key) || draft.is_stored(key));
    if let Some(format) = adapter.base_quantization.filter(|_| !is_format_set) {
        draft.settings.model.int4 = format == Quantization::Int4;
        draft.settings.model.int8 = format == Quantization::Int8;
        console::note(format!("model.{}=true, as when the adapter was trained", format.name()));
    }
    let lora = adapter.lora;
    let model = &mut draft.settings.model;
    let differences = [
        ("model.lora_rank", model.lora_rank != lora.rank),
        ("model.lora_alpha", model.lora_alpha != lora.alpha),
        ("model.lora_targets", model.lora_targets != lora.targets),
        ("model.modules_to_save", model.modules_to_save != lora.modules_to_save),
    ];
    model.lora_rank = lora.rank;
    model.lora_alpha = lora.alpha;
    model.lora_targets = lora.targets;
    model.modules_to_save = lora.modules_to_save;
    model.lora_adapter = Some(adapter.folder);
    for (key, differs) in differences {
        draft.mark_overridden(key, differs, "the adapter has its own rank, alpha and targets");
    }
}

/// LoRA covers experts, except in the stored settings of a run that left them out.
pub fn cover_experts_by_default(draft: &mut DraftSettings) {
    if !draft.is_stored("model.lora_targets") {
        draft.settings.model.lora_experts.get_or_insert(true);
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
