//! A decoder that a job names, with any adapter: finding it, and loading it.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rlhf_data::{NamedModel, Tokenizer};
use rlhf_model::{Config, Head, Model, Options, StoredAdapter, Training};
use rlhf_track::console::Bar;

use super::adapter::{fingerprint, locate_with_adapter};
use super::device::warn_of_slow_attention;

/// A decoder whose config has been read.
#[derive(Clone)]
pub struct Pretrained {
    pub files: NamedModel,
    pub config: Config,
    /// What is put on those weights.
    pub adapter: Option<StoredAdapter>,
}

impl Pretrained {
    /// `name` may be an adapter's folder.
    pub fn locate(name: &str) -> Result<Self> {
        let (files, adapter) = locate_with_adapter(name)?;
        Ok(Self { config: Config::read(files.folder())?, files, adapter })
    }

    /// `name` may also be a `config.json`.
    pub fn locate_config(name: &str) -> Result<Self> {
        let folder = Path::new(name).ends_with("config.json").then(|| Path::new(".").join(name).with_file_name(""));
        Self::locate(&folder.map_or(name.into(), |folder| folder.to_string_lossy().into_owned()))
    }

    /// Of its base and any adapter.
    pub fn fingerprint(&self) -> Result<String> {
        fingerprint(&self.files, self.adapter.as_ref())
    }

    /// Of its base.
    pub fn name(&self) -> &str {
        &self.files.name
    }

    /// Its config, and whether it is the same model as the actor.
    pub fn beside(&self, actor: &Self) -> (Config, bool) {
        (self.config.clone(), self.name() == actor.name())
    }

    /// Another of a run's models. It is given the actor's token ids, so it must mean the same by them; a teacher, whose
    /// whole distribution is used, must also know them all.
    pub fn companion(&self, path: &mut Option<String>, tokenizer: &Tokenizer, is_teacher: bool) -> Result<Self> {
        let Some(path) = path else { return Ok(Self { adapter: None, ..self.clone() }) };
        let (model, advice) = (Self::locate(path)?, "choose a model with the actor's tokenizer");
        ensure!(
            tokenizer.agrees_with(model.files.folder(), !is_teacher)?,
            "{path} gives tokens other ids than {} does; {advice}",
            self.name()
        );
        let rows = model.config.vocabulary;
        let needed = self.config.vocabulary;
        ensure!(
            rows >= needed,
            "{path} has a vocabulary of {rows}, and the actor can produce ids up to {needed}; {advice}"
        );
        *path = model.adapter.as_ref().map_or(model.name().into(), |adapter| adapter.folder.to_string_lossy().into());
        Ok(model)
    }

    pub fn load(&self, mut options: Options) -> Result<Model> {
        if let Some(adapter) = self.adapter.as_ref().filter(|_| options.training == Training::Frozen) {
            options.training = Training::Lora(adapter.lora.clone());
        }
        if let Some(adapter) = self.adapter.as_ref().filter(|it| it.labels.is_some() && options.head == Head::Language)
        {
            bail!(
                "the adapter {} is a classifier's; name a language model's, or give it as reward.model.path",
                adapter.folder.display()
            );
        }
        self.files.fetch_weights()?;
        warn_of_slow_attention(&*options.kernels, self.name(), self.config.heads);
        let bar = Bar::new("loading", 1);
        let mut model = Model::load_with_progress(self.files.folder(), options, |done, total| {
            bar.set_total(total);
            bar.set(done);
        })?;
        if let Some(adapter) = &self.adapter {
            let failure = || format!("the adapter {} does not fit {}", adapter.folder.display(), self.name());
            model.load_trained(&adapter.folder).with_context(failure)?;
        }
        Ok(model)
    }
}
