//! Finds a model's files, in a folder or on the hub.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::RepoTypeModel;
use rlhf_track::console;
use serde_json::Value;

use super::errors::{cause, is_unreachable};
use super::names::{NAMED_TEMPLATES, OF_VISION, OPTIONAL, TOKENIZER, VOCABULARY, template_name};
use super::{OnDownload, Repository, is_hub_name, retrying};
use crate::{sha256, sha256_of_file};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// A folder that holds a model's config and tokenizer. Weights come later, so that a job can be refused before them.
pub struct ModelFiles {
    folder: PathBuf,
    hub: Option<Repository<RepoTypeModel>>,
}

impl ModelFiles {
    /// `name` is a folder if one exists, and else a hub name, with any `@REVISION`.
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
        let config = serde_json::from_slice::<Value>(&std::fs::read(hub.snapshot().join("config.json"))?);
        let has_vision = config.is_ok_and(|config| config["vision_config"].is_object());
        let of_vision = if has_vision { OF_VISION.to_vec() } else { Vec::new() };
        // The vocabulary comes last, so a cache that has it lacks nothing else of the tokenizer.
        for file in named_templates(&mut hub).iter().map(String::as_str).chain(OPTIONAL).chain(of_vision) {
            hub.fetch_if_present(file, None)?;
        }
        if hub.fetch_if_present(TOKENIZER, None)?.is_none() {
            hub.fetch_if_present(VOCABULARY, None)?;
        }
        hub.remember()?;
        Ok(Self { folder: hub.snapshot(), hub: Some(hub) })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Makes sure that the weights are in the folder too.
    pub fn fetch_weights(&self, on_download: &OnDownload) -> Result<()> {
        let Some(hub) = &self.hub else { return Ok(()) };
        if hub.fetch_if_present(SINGLE, Some(on_download))?.is_some() {
            return Ok(());
        }
        if hub.fetch_if_present(INDEX, None)?.is_none() {
            if hub.offline.is_some() {
                return Err(hub.not_cached(SINGLE));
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
        let index = self.folder.join(INDEX);
        if self.folder.join(SINGLE).exists() || !index.exists() {
            return Ok([SINGLE.into()].into());
        }
        let json: Value =
            serde_json::from_slice(&std::fs::read(&index)?).with_context(|| index.display().to_string())?;
        let shards = json["weight_map"].as_object().into_iter().flat_map(|map| map.values().filter_map(Value::as_str));
        let check = |shard: &str| {
            let is_inside = Path::new(shard).file_name() == Some(shard.as_ref());
            ensure!(is_inside, "{} names `{shard}`, outside its folder", index.display());
            Ok(shard.to_owned())
        };
        shards.map(check).collect()
    }

    /// Of the config, the tokenizer and the weights, once they are fetched. Runs store it, so what goes into it must
    /// stay the same in every release.
    pub fn fingerprint(&self) -> Result<String> {
        let weights = self.weight_files()?;
        let names = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"];
        let paths = names.into_iter().chain(weights.iter().map(String::as_str)).map(|name| self.folder.join(name));
        Ok(sha256(paths.filter(|path| path.exists()).map(|path| sha256_of_file(&path)).collect::<Result<String>>()?))
    }
}

/// Their paths. The hub refuses to list a folder that is not there, and a mirror may list nothing at all.
fn named_templates(hub: &mut Repository<RepoTypeModel>) -> Vec<String> {
    let list = || retrying(|| (hub.list(&hub.commit, Some(NAMED_TEMPLATES)), false));
    match hub.offline.is_none().then(list) {
        Some(Ok(paths)) => return paths.into_iter().filter(|path| template_name(path).is_some()).collect(),
        // A named commit was not asked about, so this is the first sign.
        Some(Err(error)) if is_unreachable(&error) && hub.commit == hub.revision => hub.go_offline(&error),
        Some(Err(error)) if is_unreachable(&error) => console::warn(format!(
            "the hub did not list the named chat templates of {} ({}), so only those in the cache are used",
            hub.title(),
            cause(&error)
        )),
        _ => {}
    }
    Vec::new()
}
