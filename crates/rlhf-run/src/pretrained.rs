//! Finds and loads a model that the user names: by its hub name, or by the folder of a model, an adapter or a run.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rlhf_data::{NamedModel, expand_home, sha256, sha256_of_file};
use rlhf_model::{Head, Model, ModelConfig, ModelOptions, StoredAdapter, Training};
use rlhf_track::console::Bar;

use crate::checkpoint::{self, Manifest};
use crate::device::warn_of_slow_attention;
use crate::folder;

/// A decoder whose config has been read, but not its weights.
#[derive(Clone)]
pub struct Pretrained {
    pub files: NamedModel,
    pub config: ModelConfig,
    /// A LoRA adapter to load on top of those files.
    pub adapter: Option<StoredAdapter>,
}

impl Pretrained {
    pub fn locate(name: &str) -> Result<Self> {
        let (files, adapter) = locate_with_adapter(name)?;
        Ok(Self { config: ModelConfig::read(files.folder())?, files, adapter })
    }

    /// Like [`locate`](Self::locate), but `name` may also be a `config.json`.
    pub fn locate_config(name: &str) -> Result<Self> {
        if !Path::new(name).ends_with("config.json") {
            return Self::locate(name);
        }
        let folder = Path::new(".").join(name).with_file_name("");
        Self::locate(&folder.to_string_lossy())
    }

    /// The name of the base model.
    pub fn name(&self) -> &str {
        &self.files.name
    }

    pub(crate) fn fingerprint(&self) -> Result<String> {
        fingerprint(&self.files, self.adapter.as_ref())
    }

    pub fn load(&self, mut options: ModelOptions) -> Result<Model> {
        if let Some(adapter) = &self.adapter {
            if adapter.labels.is_some() && options.head == Head::Language {
                bail!(
                    "the adapter {} is a classifier's; name a language model's, or give it as reward.model.path",
                    adapter.folder.display()
                );
            }
            if options.training != Training::Full {
                options.training = Training::Lora(adapter.lora.clone());
            }
        }
        self.files.fetch_weights()?;
        for heads in self.config.attention_heads() {
            warn_of_slow_attention(&*options.kernels, self.name(), heads);
        }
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

/// Finds the model that `name` stands for. If that is an adapter, returns its base model and the adapter.
pub fn locate_with_adapter(name: &str) -> Result<(NamedModel, Option<StoredAdapter>)> {
    let name = follow_run_folder(name)?;
    let folder = PathBuf::from(expand_home(&name));
    if !StoredAdapter::is_in(&folder) {
        return Ok((NamedModel::locate(&name)?, None));
    }
    let adapter = StoredAdapter::open(&folder)?;
    Ok((NamedModel::locate(&base_of(&adapter)?)?, Some(adapter)))
}

/// Whether `name` is a run's folder, and not a model's.
pub(crate) fn names_a_run(name: &str) -> bool {
    let path = PathBuf::from(expand_home(name));
    folder::is_run(&path) && !path.join("config.json").exists()
}

/// If `name` is a run's folder, returns the path of the model that the run trained. Any other name is left as it is.
pub(crate) fn follow_run_folder(name: &str) -> Result<String> {
    if !names_a_run(name) {
        return Ok(name.into());
    }
    Ok(trained_model(expand_home(name).as_ref())?.to_string_lossy().into())
}

/// Returns the exported model of a run that has finished, and the newest checkpoint's actor for any other run.
pub(crate) fn trained_model(run: &Path) -> Result<PathBuf> {
    let name = run.display();
    let manifest = Manifest::read(run)?.with_context(|| {
        format!("{name} is a folder, but no run's, since it has no run.json; for a model, write model.path={name}")
    })?;
    let export = run.join(folder::MODEL);
    if manifest.finished.is_some() && export.exists() {
        return Ok(export);
    }
    if let Some(checkpoint) = checkpoint::newest(run)? {
        return Ok(checkpoint.path.join("actor"));
    }
    ensure!(export.exists(), "the run in {name} has saved no model and no checkpoint yet");
    Ok(export)
}

/// Returns the name by which stored settings find a model again from any working directory.
pub(crate) fn stored_name(base: &NamedModel, adapter: Option<&StoredAdapter>) -> String {
    adapter.map_or(base.name.clone(), |adapter| adapter.folder.to_string_lossy().into())
}

/// Hashes a model's files, and those of its adapter if it has one.
pub(crate) fn fingerprint(base: &NamedModel, adapter: Option<&StoredAdapter>) -> Result<String> {
    let Some(adapter) = adapter else { return base.fingerprint() };
    let mut hashes = String::new();
    for file in adapter.files() {
        hashes += &sha256_of_file(&file)?;
    }
    Ok(sha256(hashes + &base.fingerprint()?))
}

/// Returns the base model that an adapter's config names.
pub(crate) fn base_of(adapter: &StoredAdapter) -> Result<String> {
    let folder = adapter.folder.display();
    let advice = format!("set model.path to its base, and model.lora_adapter={folder}");
    let base = adapter.base.clone().with_context(|| format!("the adapter {folder} names no base model; {advice}"))?;
    let path = Path::new(&base);
    ensure!(path.is_relative() || path.exists(), "the adapter {folder} is for {base}, which does not exist; {advice}");
    Ok(base)
}
