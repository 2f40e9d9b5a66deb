//! A model on disk or on the hub. Its weights are downloaded only when they are needed.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use rlhf_track::console::{self, Bar};

use crate::hub::{ModelFiles, OnDownload};
use crate::locate::absolute_name;

#[derive(Clone)]
pub struct NamedModel {
    /// A hub name, or an absolute path.
    pub name: String,
    files: Arc<ModelFiles>,
    fingerprint: Arc<OnceLock<String>>,
}

impl NamedModel {
    pub fn locate(name: &str) -> Result<Self> {
        Ok(Self { files: Arc::new(ModelFiles::locate(name)?), name: absolute_name(name)?, fingerprint: Arc::default() })
    }

    pub fn folder(&self) -> &Path {
        self.files.folder()
    }

    /// Downloads any missing weights, with a progress bar.
    pub fn fetch_weights(&self) -> Result<()> {
        let name = self.name.clone();
        let bar = OnceLock::new();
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

    /// Returns a hash of the model's files. The first call downloads and reads the weights.
    pub fn fingerprint(&self) -> Result<String> {
        if let Some(known) = self.fingerprint.get() {
            return Ok(known.clone());
        }
        self.fetch_weights()?;
        let fingerprint = self.files.fingerprint()?;
        Ok(self.fingerprint.get_or_init(|| fingerprint).clone())
    }
}
