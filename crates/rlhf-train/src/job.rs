//! What every command does first: resolve the settings, find the model, and read its tokenizer.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use rlhf_data::{ModelFiles, OnDownload, Tokenizer, arithmetic};
use rlhf_host::Registry;
use rlhf_model::{Config as ModelConfig, Head, Model, Options, Training};
use rlhf_track::console::{self, Bar};

use crate::dataset::{Example, Loader, Use};
use crate::memory::Budget;
use crate::policy::Responder;
use crate::settings::{Config, Inputs, Section};

pub struct Job {
    pub config: Config,
    pub registry: Registry,
    pub actor: Checkpoint,
    pub tokenizer: Tokenizer,
}

/// A model whose config has been read, and whose weights have not.
#[derive(Clone)]
pub struct Checkpoint {
    /// A hub name, or an absolute path.
    pub name: String,
    pub config: ModelConfig,
    files: Arc<ModelFiles>,
}

impl Job {
    pub fn open(inputs: &Inputs) -> Result<Self> {
        let registry = Registry::discover()?;
        let mut config = Config::resolve(inputs, &registry)?;
        let settings = &mut config.settings;
        let name = settings
            .model
            .path
            .as_ref()
            .context("data is named but no model; set model.path to a folder or a hub name")?;
        let actor = Checkpoint::locate(name)?;
        settings.model.path = Some(actor.name.clone());
        let tokenizer = Tokenizer::load(actor.folder(), &settings.data.template_args)?;
        if !tokenizer.has_template() {
            config.set_aside(&["data.template_args"], "the model has no chat template");
        }
        Ok(Self { config, registry, actor, tokenizer })
    }

    pub fn training_data(&mut self, purpose: Use) -> Result<Vec<Example>> {
        let data = &self.config.settings.data;
        ensure!(
            !data.train_files.is_empty(),
            "there is no training data; set data.train_files to a file, or to {}",
            arithmetic::TRAIN
        );
        let examples = self.loader().load(&data.train_files, data.train_max_samples, purpose)?;
        make_absolute(&mut self.config.settings.data.train_files)?;
        Ok(examples)
    }

    /// Empty if no files are named.
    pub fn validation_data(&mut self) -> Result<Vec<Example>> {
        let data = &self.config.settings.data;
        let examples = self.loader().load(&data.val_files, data.val_max_samples, Use::Prompts)?;
        make_absolute(&mut self.config.settings.data.val_files)?;
        Ok(examples)
    }

    pub fn announce_demo(&self) {
        if self.config.is_demo {
            console::note(
                "Neither a model nor data is named, so this is the demo: small sums, answered in a few tokens.",
            );
        }
    }

    fn loader(&self) -> Loader<'_> {
        Loader { settings: &self.config.settings, tokenizer: &self.tokenizer, model: &self.actor.config }
    }

    /// The model, for a command that only samples. Reports the settings of training, and `unused`, as not applying.
    pub fn load_for_sampling(&mut self, responder: &Responder, examples: &[Example], unused: &[&str]) -> Result<Model> {
        let training = [
            "reference",
            "algorithm",
            "critic",
            "model.lora_rank",
            "model.lora_alpha",
            "model.lora_targets",
            "model.export_dtype",
            "data.batch_size",
        ];
        let is_used = |key: &str| ["actor.max_tokens", "plugins.reward", "trainer.memory_gb"].contains(&key);
        let entries = self.config.settings.entries();
        let others = entries.iter().map(|entry| entry.key.as_str()).filter(|key| !is_used(key));
        let others =
            others.filter(|key| ["actor.", "plugins.", "trainer."].iter().any(|section| key.starts_with(section)));
        self.config.set_aside(
            &others.chain(training).chain(unused.iter().copied()).collect::<Vec<_>>(),
            "this command only samples",
        );
        self.announce_demo();
        self.config.not_applying().for_each(console::note);

        let options = Options::new(Head::Language, Training::Frozen);
        let mut budget = Budget::new(&self.config.settings);
        budget.add_model(&self.actor.config, &options, false, responder.config.limits.tokens)?;
        budget.add_sampling(&self.actor.config, responder, examples, examples.len())?;
        budget.check(|_| Ok(Vec::new()))?;
        self.actor.load(options)
    }
}

impl Checkpoint {
    pub fn locate(name: &str) -> Result<Self> {
        let files = Arc::new(ModelFiles::locate(name)?);
        Ok(Self { name: absolute(name)?, config: ModelConfig::read(files.folder())?, files })
    }

    pub fn folder(&self) -> &Path {
        self.files.folder()
    }

    pub fn load(&self, options: Options) -> Result<Model> {
        let (name, bar) = (self.name.clone(), OnceLock::new());
        let on_download: OnDownload = Arc::new(move |done, total| {
            let bar = bar.get_or_init(|| {
                console::note(format!("Downloading {name} ({} MB)", total / 1_000_000));
                Bar::bytes("downloading")
            });
            bar.set_total(total as usize);
            bar.set(done as usize);
        });
        self.files.fetch_weights(&on_download)?;
        drop(on_download);
        Model::load(self.folder(), options)
    }
}

/// So that the stored settings repeat the run from any folder. A hub name or a built-in task stays as it is.
fn absolute(name: &str) -> Result<String> {
    Ok(if Path::new(name).exists() {
        std::path::absolute(name)?.components().collect::<std::path::PathBuf>().to_string_lossy().into()
    } else {
        name.into()
    })
}

fn make_absolute(names: &mut [String]) -> Result<()> {
    names.iter_mut().try_for_each(|name| absolute(name).map(|absolute| *name = absolute))
}
