//! Finds a model's files: in a folder, or on the Hugging Face hub, through the cache that Python's tools use.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use serde_json::Value;

use crate::tokenizer::FILES as TOKENIZER_FILES;

const INDEX: &str = "model.safetensors.index.json";

/// Told the bytes received and the bytes in all, as a file downloads.
pub type OnDownload = Arc<dyn Fn(u64, u64) + Send + Sync>;

/// A folder that holds a model's config and tokenizer. Weights come later, so that a job can be refused before them.
pub struct ModelFiles {
    folder: PathBuf,
    hub: Option<Hub>,
}

struct Hub {
    name: String,
    repository: HFRepositorySync<RepoTypeModel>,
    /// Fixed by the first file, so that all come from one snapshot.
    commit: Option<String>,
    /// Why only the cache is used, if so.
    offline: Option<String>,
}

impl ModelFiles {
    /// `name` is a folder if one exists, and else a hub name.
    pub fn locate(name: &str) -> Result<Self> {
        let path = Path::new(name);
        if path.is_dir() {
            ensure!(path.join("config.json").exists(), "the folder {name} has no config.json, so it holds no model");
            return Ok(Self { folder: path.into(), hub: None });
        }
        ensure!(!path.exists(), "the model {name} is a file; name the folder that holds config.json and the weights");
        let is_part = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(name.split('/').count() <= 2 && name.split('/').all(is_part), "the model folder {name} does not exist");

        let mut hub = Hub::new(name)?;
        let config = match hub.fetch("config.json", None) {
            Err(error @ (HFError::Request { .. } | HFError::Http { .. } | HFError::RateLimited { .. })) => {
                hub.offline = Some(format!("the hub cannot be reached ({error})"));
                hub.fetch("config.json", None)
            }
            outcome => outcome,
        };
        let config = config.map_err(|error| hub.explain("config.json", error))?;
        let folder = config.parent().context("the hub cache has an unexpected layout")?.to_owned();
        hub.commit = folder.file_name().map(|commit| commit.to_string_lossy().into_owned());
        for file in TOKENIZER_FILES {
            hub.fetch_if_present(file, None)?;
        }
        Ok(Self { folder, hub: Some(hub) })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Makes sure that the weights are in the folder too.
    pub fn fetch_weights(&self, on_download: &OnDownload) -> Result<()> {
        let Some(hub) = &self.hub else { return Ok(()) };
        if hub.fetch_if_present("model.safetensors", Some(on_download))?.is_some() {
            return Ok(());
        }
        let Some(index) = hub.fetch_if_present(INDEX, None)? else {
            if hub.offline.is_some() {
                return Err(hub.not_cached("model.safetensors"));
            }
            bail!(
                "the model {} has no safetensors weights; save it again with transformers' save_pretrained",
                hub.name
            );
        };
        let index: Value =
            serde_json::from_slice(&std::fs::read(&index)?).with_context(|| index.display().to_string())?;
        let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values().filter_map(Value::as_str));
        for shard in shards.collect::<BTreeSet<_>>() {
            ensure!(
                Path::new(shard).file_name() == Some(shard.as_ref()),
                "{INDEX} of {} names `{shard}`, outside its folder",
                hub.name
            );
            hub.fetch(shard, Some(on_download)).map_err(|error| hub.explain(shard, error))?;
        }
        Ok(())
    }
}

impl Hub {
    fn new(name: &str) -> Result<Self> {
        let client = HFClient::builder().retry_max_attempts(3).build_sync().context("cannot start the hub client")?;
        let (owner, model) = hf_hub::split_id(name);
        // hf-hub does not read this variable itself.
        let offline =
            std::env::var("HF_HUB_OFFLINE").is_ok_and(|on| ["1", "true", "yes", "on"].contains(&&*on.to_lowercase()));
        let offline = offline.then(|| "HF_HUB_OFFLINE is set".to_owned());
        Ok(Self { name: name.into(), repository: client.model(owner, model), commit: None, offline })
    }

    fn fetch(&self, file: &str, on_download: Option<&OnDownload>) -> Result<PathBuf, HFError> {
        self.repository
            .download_file()
            .filename(file)
            .maybe_revision(self.commit.clone())
            .local_files_only(self.offline.is_some())
            .maybe_progress(on_download.map(|report| Progress::new(Relay(report.clone()))))
            .send()
    }

    fn fetch_if_present(&self, file: &str, on_download: Option<&OnDownload>) -> Result<Option<PathBuf>> {
        match self.fetch(file, on_download) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(self.explain(file, error)),
        }
    }

    fn not_cached(&self, file: &str) -> Error {
        anyhow!(
            "the model {} is not a folder, its {file} is not in the Hugging Face cache, and {}.\nRun once with a network \
             connection to download it, or name a local model folder with model.path=FOLDER.",
            self.name,
            self.offline.as_deref().unwrap_or("it cannot be downloaded"),
        )
    }

    fn explain(&self, file: &str, error: HFError) -> Error {
        let name = &self.name;
        match error {
            _ if self.offline.is_some() => self.not_cached(file),
            HFError::RepoNotFound { .. } | HFError::EntryNotFound { .. } => {
                anyhow!("{name} is not a folder, and the hub has no such model with a {file}; check the spelling")
            }
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => anyhow!(
                "{name} is not a folder, and on the hub it is gated, private or unknown; check the spelling, or accept \
                 its terms on huggingface.co and set HF_TOKEN"
            ),
            error => anyhow!("cannot download {file} of {name}: {error}; check the network and run the command again"),
        }
    }
}

struct Relay(OnDownload);

impl ProgressHandler for Relay {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.0(file.bytes_completed, file.total_bytes));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                self.0(*bytes_completed, *total_bytes);
            }
            _ => {}
        }
    }
}
