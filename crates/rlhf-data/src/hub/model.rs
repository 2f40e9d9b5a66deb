//! Finds a model's files, in a local folder or on the hub.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::RepoTypeModel;
use rayon::prelude::*;
use rlhf_track::console;
use serde_json::Value;

use super::errors::{cause, is_unreachable};
use super::names::{NAMED_TEMPLATES, OPTIONAL_TOKENIZER_FILES, TOKENIZER, VISION_FILES, VOCABULARY, template_name};
use super::{Attempt, OnDownload, Repository, is_hub_name, with_retries};
use crate::hash::{sha256, sha256_of_file};

const SINGLE_WEIGHTS_FILE: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// A folder with a model's config and tokenizer. The weights are downloaded separately, so that an invalid job can be
/// rejected before a long download.
pub struct ModelFiles {
    folder: PathBuf,
    hub: Option<Repository<RepoTypeModel>>,
}

impl ModelFiles {
    /// Treats `name` as a folder if one exists, and otherwise as a hub name with an optional `@REVISION`.
    pub fn locate(name: &str) -> Result<Self> {
        let path = PathBuf::from(&*shellexpand::tilde(name));
        if path.is_dir() {
            ensure!(path.join("config.json").exists(), "the folder {name} has no config.json, so it holds no model");
            return Ok(Self { folder: path, hub: None });
        }
        ensure!(!path.exists(), "the model {name} is a file; name the folder that holds config.json and the weights");
        let named = name.strip_prefix("hf://").unwrap_or(name);
        let (repository, revision) = named.split_once('@').map_or((named, None), |(name, at)| (name, Some(at)));
        ensure!(is_hub_name(repository), "the model folder {name} does not exist");

        let mut hub = Repository::new(repository, revision, RepoTypeModel, "model", "model.path=FOLDER")?;
        hub.pin("config.json")?;
        hub.fetch("config.json", None)?;
        let config = json5::from_str::<Value>(&std::fs::read_to_string(hub.snapshot().join("config.json"))?);
        let has_vision = config.is_ok_and(|config| config["vision_config"].is_object());
        let vision_files = if has_vision { VISION_FILES.to_vec() } else { Vec::new() };
        // The vocabulary is fetched last, so a cache that has it also has the tokenizer's other files.
        for file in
            named_templates(&mut hub).iter().map(String::as_str).chain(OPTIONAL_TOKENIZER_FILES).chain(vision_files)
        {
            hub.fetch_if_present(file, None)?;
        }
        if hub.fetch_if_present(TOKENIZER, None)?.is_none() {
            hub.fetch_if_present(VOCABULARY, None)?;
        }
        hub.write_ref()?;
        Ok(Self { folder: hub.snapshot(), hub: Some(hub) })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Downloads any weights that are not in the folder yet.
    pub fn fetch_weights(&self, on_download: &OnDownload) -> Result<()> {
        let Some(hub) = &self.hub else { return Ok(()) };
        if hub.fetch_if_present(SINGLE_WEIGHTS_FILE, Some(on_download))?.is_some() {
            return Ok(());
        }
        if hub.fetch_if_present(WEIGHTS_INDEX, None)?.is_none() {
            if hub.offline.is_some() {
                return Err(hub.not_cached(SINGLE_WEIGHTS_FILE));
            }
            bail!(
                "the model {} has no safetensors weights, and pickle weights (.bin) are not read; save it again with \
                 transformers' save_pretrained",
                hub.name
            );
        }
        for shard in self.weight_files()? {
            hub.fetch(&shard, Some(on_download))?;
        }
        Ok(())
    }

    fn weight_files(&self) -> Result<BTreeSet<String>> {
        let index = self.folder.join(WEIGHTS_INDEX);
        if self.folder.join(SINGLE_WEIGHTS_FILE).exists() || !index.exists() {
            return Ok([SINGLE_WEIGHTS_FILE.into()].into());
        }
        let json: Value =
            serde_json::from_slice(&std::fs::read(&index)?).with_context(|| index.display().to_string())?;
        let shards = json["weight_map"].as_object().into_iter().flat_map(|map| map.values().filter_map(Value::as_str));
        let check = |shard: &str| {
            let is_contained_path = Path::new(shard).file_name() == Some(shard.as_ref());
            ensure!(is_contained_path, "{} names `{shard}`, outside its folder", index.display());
            Ok(shard.to_owned())
        };
        shards.map(check).collect()
    }

    /// Hashes the config, the tokenizer and the weights, which must have been fetched. Runs store the result, so its
    /// definition must never change.
    pub fn fingerprint(&self) -> Result<String> {
        let weights = self.weight_files()?;
        let names = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"];
        let paths = names.into_iter().chain(weights.iter().map(String::as_str)).map(|name| self.folder.join(name));
        let paths: Vec<PathBuf> = paths.filter(|path| path.exists()).collect();
        Ok(sha256(paths.par_iter().map(|path| sha256_of_file(path)).collect::<Result<String>>()?))
    }
}

/// Lists the paths of the model's named chat templates. Failure is not an error: the hub rejects a request for a folder
/// that does not exist, and a mirror may not support listing at all.
fn named_templates(hub: &mut Repository<RepoTypeModel>) -> Vec<String> {
    if hub.offline.is_some() {
        return Vec::new();
    }
    match with_retries(|| Attempt::of_metadata(hub.list(&hub.commit, Some(NAMED_TEMPLATES)))) {
        Ok(paths) => return paths.into_iter().filter(|path| template_name(path).is_some()).collect(),
        // Pinning a commit hash needs no request, so this is the first sign that the hub is unreachable.
        Err(error) if is_unreachable(&error) && hub.commit == hub.revision => hub.go_offline(&error),
        Err(error) if is_unreachable(&error) => console::warn(format!(
            "the hub did not list the named chat templates of {} ({}), so only those in the cache are used",
            hub.title(),
            cause(&error)
        )),
        Err(_) => {}
    }
    Vec::new()
}
