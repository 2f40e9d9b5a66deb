//! Finds a job's models, and checks that they can work together.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rlhf_model::{ClassifierConfig, StoredAdapter};
use rlhf_settings::Settings;

use super::Resolver;
use crate::plugins::ObjectivePlugins;
use crate::pretrained::{Pretrained, names_a_run, stored_name};
use crate::spec::{AuxiliaryModels, AuxiliarySpec, ModelSpecs, Role};

pub fn locate_actor(settings: &mut Settings) -> Result<Pretrained> {
    let model = &mut settings.model;
    let name = model.path.as_ref().context("data is named but no model; set model.path to a folder or a hub name")?;
    let mut actor = Pretrained::locate(name)?;
    model.path = Some(actor.name().into());
    // A missing adapter is allowed here, and refused later by `Job::require_adapter`.
    if let Some(folder) = model.lora_adapter.as_ref().filter(|folder| folder.exists()) {
        actor.adapter = Some(StoredAdapter::open(folder)?);
    }
    Ok(actor)
}

impl Resolver {
    pub(super) fn locate_auxiliary_models(
        &mut self,
        plugins: &ObjectivePlugins,
    ) -> Result<AuxiliaryModels<Pretrained>> {
        let models = locate_needed(plugins, &mut self.draft.settings, &self.actor, Pretrained::locate)?;
        for (role, model) in models.iter() {
            if model.name() != self.actor.name() {
                self.require_same_vocabulary(role, model)?;
            }
            self.context_length = self.context_length.min(model.config.context);
        }
        ensure!(
            models.critic.as_ref().is_none_or(|critic| critic.adapter.is_none()),
            "critic.path is an adapter; name a whole model, such as the `critic` or `model` folder of its run"
        );
        Ok(models)
    }

    /// Every model is given the actor's token ids, so it must read them as the actor does. The teacher's whole
    /// distribution is used, so its tokenizer must also have every one of the actor's tokens.
    fn require_same_vocabulary(&self, role: Role, model: &Pretrained) -> Result<()> {
        let name = stored_name(&model.files, model.adapter.as_ref());
        let advice = "choose a model with the actor's tokenizer";
        ensure!(
            self.tokenizer.agrees_with(model.files.folder(), role != Role::Teacher)?,
            "{name} gives tokens other ids than {} does; {advice}",
            self.actor.name()
        );
        ensure!(
            model.config.vocabulary >= self.actor.config.vocabulary,
            "{name} has a vocabulary of {}, and the actor can produce ids up to {}; {advice}",
            model.config.vocabulary,
            self.actor.config.vocabulary
        );
        Ok(())
    }
}

/// Finds the models that the objective needs besides the actor. One that the settings do not name is the actor's base.
pub fn locate_needed(
    plugins: &ObjectivePlugins,
    settings: &mut Settings,
    actor: &Pretrained,
    locate: fn(&str) -> Result<Pretrained>,
) -> Result<AuxiliaryModels<Pretrained>> {
    let is_preference = matches!(plugins, ObjectivePlugins::Preference(_));
    if is_preference && plugins.needs_model(Role::Reference) && settings.reference.path.is_none() {
        // `rlhf eval RUN` replaces model.path by the trained model, and must still find the original reference.
        settings.reference.path = settings.model.path.clone();
    }
    AuxiliaryModels::try_from_fn(|role| {
        if !plugins.needs_model(role) {
            return Ok(None);
        }
        let path = match role {
            Role::Actor => &mut settings.model.path,
            Role::Critic => &mut settings.critic.path,
            Role::Reference => &mut settings.reference.path,
            Role::Teacher => &mut settings.teacher.path,
        };
        let Some(path) = path else { return Ok(Some(Pretrained { adapter: None, ..actor.clone() })) };
        ensure!(
            role != Role::Critic || !names_a_run(path),
            "critic.path={path} is a run's folder, which may hold two models; name its `critic` or its `model` folder"
        );
        let model = locate(path)?;
        *path = stored_name(&model.files, model.adapter.as_ref());
        Ok(Some(model))
    })
}

pub fn model_specs(
    actor: &Pretrained,
    auxiliary: &AuxiliaryModels<Pretrained>,
    reward: Option<Arc<ClassifierConfig>>,
) -> ModelSpecs {
    let auxiliary = auxiliary
        .map(|model| AuxiliarySpec { config: model.config.clone(), has_actors_base: model.name() == actor.name() });
    ModelSpecs { actor: actor.config.clone(), auxiliary, reward }
}
