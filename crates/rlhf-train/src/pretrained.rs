//! A model on disk or on the hub, whose weights are fetched only when they are needed.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use rlhf_data::{ModelFiles, OnDownload, Tokenizer, absolute};
use rlhf_model::{Config, Model, Options};
use rlhf_track::console::{self, Bar};

use crate::device::warn_of_slow_attention;

#[derive(Clone)]
pub struct Files {
    /// A hub name, or an absolute path.
    pub name: String,
    files: Arc<ModelFiles>,
    fingerprint: Arc<OnceLock<String>>,
}

impl Files {
    pub fn locate(name: &str) -> Result<Self> {
        Ok(Self { files: Arc::new(ModelFiles::locate(name)?), name: absolute(name)?, fingerprint: Arc::default() })
    }

    pub fn folder(&self) -> &Path {
        self.files.folder()
    }

    pub fn fetch_weights(&self) -> Result<()> {
        let (name, bar) = (self.name.clone(), OnceLock::new());
        let on_download: OnDownload = Arc::new(move |done, total| {
            let bar = bar.get_or_init(|| {
                console::note(format!("Downloading {name} ({} MB)", total / 1_000_000));
                Bar::bytes("downloading")
            });
            bar.set_total(total as usize);
            bar.set(done as usize);
        });
        self.files.fetch_weights(&on_download)
    }

    pub fn fingerprint(&self) -> Result<String> {
        if let Some(known) = self.fingerprint.get() {
            return Ok(known.clone());
        }
        let fingerprint = self.fetch_weights().and_then(|()| self.files.fingerprint())?;
        Ok(self.fingerprint.get_or_init(|| fingerprint).clone())
    }
}

/// A decoder whose config has been read.
#[derive(Clone)]
pub struct Pretrained {
    pub files: Files,
    pub config: Config,
}

impl Pretrained {
    pub fn locate(name: &str) -> Result<Self> {
        let files = Files::locate(name)?;
        Ok(Self { config: Config::read(files.folder())?, files })
    }

    pub fn name(&self) -> &str {
        &self.files.name
    }

    /// Its config, and whether it is the same model as the actor.
    pub fn beside(&self, actor: &Self) -> (Config, bool) {
        (self.config.clone(), self.name() == actor.name())
    }

    /// The critic's or the reference's model. It is given the actor's token ids, so it must mean the same by them.
    pub fn companion(&self, path: &mut Option<String>, tokenizer: &Tokenizer) -> Result<Self> {
        let Some(path) = path else { return Ok(self.clone()) };
        let (model, advice) = (Self::locate(path)?, "choose a model with the actor's tokenizer");
        ensure!(
            tokenizer.agrees_with(model.files.folder())?,
            "{path} gives tokens other ids than {} does; {advice}",
            self.name()
        );
        let (rows, needed) = (model.config.vocabulary, self.config.vocabulary);
        ensure!(
            rows >= needed,
            "{path} has a vocabulary of {rows}, and the actor can produce ids up to {needed}; {advice}"
        );
        *path = model.name().into();
        Ok(model)
    }

    pub fn load(&self, options: Options) -> Result<Model> {
        self.files.fetch_weights()?;
        warn_of_slow_attention(&*options.kernels, self.name(), self.config.heads);
        let bar = Bar::new("loading", 1);
        Model::load_with_progress(self.files.folder(), options, |done, total| {
            bar.set_total(total);
            bar.set(done);
        })
    }
}

pub fn require_room(tokenizer: &Tokenizer, vocabulary: usize, model: &str) -> Result<()> {
    let tokens = tokenizer.size();
    ensure!(
        tokens <= vocabulary,
        "the tokenizer of {model} has {tokens} tokens, more than the {vocabulary} rows of its embedding \
         (`vocab_size`); use the model's own tokenizer, or resize the embedding"
    );
    Ok(())
}
