//! Hashes a run's data, models and code, so that a later command can tell whether it resumes the same run.

use std::collections::BTreeMap;

use anyhow::Result;
use rlhf_data::sha256_of_file;
use rlhf_host::PluginOrigin;

use crate::checkpoint::Identity;
use crate::job::TrainingJob;
use crate::pretrained::fingerprint;

impl TrainingJob {
    pub fn identity(&mut self) -> Result<Identity> {
        let settings = self.spec.settings.masked().collect();
        Ok(Identity { settings, contents: self.content_hashes()?, code: self.code_hashes()? })
    }

    /// Hashes the data and the models. Each hash is stored under its setting's key, which the error names if it
    /// changes.
    fn content_hashes(&self) -> Result<BTreeMap<String, String>> {
        let mut hashes = BTreeMap::new();
        for (key, data) in [("data.train_files", Some(&self.train)), ("data.val_files", self.val.as_ref())] {
            let Some(data) = data else { continue };
            hashes.insert(key.into(), data.fingerprint().into());
            hashes.insert(format!("{key} (its tools)"), data.tools_fingerprint().into());
        }

        let template_key = match self.spec.settings.data.chat_template {
            Some(_) => "data.chat_template",
            None => "model.path (its templates or end tokens)",
        };
        hashes.insert(template_key.into(), self.job.tokenizer.fingerprint().into());

        let actor = &self.job.actor;
        hashes.insert("model.path".into(), actor.files.fingerprint()?);
        if actor.adapter.is_some() {
            hashes.insert("model.lora_adapter".into(), actor.fingerprint()?);
        }
        for (role, model) in self.auxiliary.iter() {
            hashes.insert(format!("{}.path", role.name()), model.fingerprint()?);
        }
        if let Some(model) = self.rewards.reward_model() {
            hashes.insert("reward.model.path".into(), fingerprint(&model.files, model.adapter.as_ref())?);
        }
        Ok(hashes)
    }

    fn code_hashes(&mut self) -> Result<BTreeMap<String, String>> {
        let mut hashes = BTreeMap::new();
        for (label, path) in self.rewards.files() {
            hashes.insert(label, sha256_of_file(path)?);
        }
        for path in self.job.task.iter().flat_map(|task| &task.files) {
            let label = format!("the task's {}", path.file_name().unwrap_or_default().display());
            hashes.insert(label, sha256_of_file(path)?);
        }
        if let Some(path) = &self.spec.settings.data.generator {
            hashes.insert("data.generator".into(), sha256_of_file(path)?);
        }
        for (_, instance) in self.plugins() {
            let plugin = instance.descriptor();
            if let PluginOrigin::File { sha256, .. } = &plugin.origin {
                hashes.insert(format!("the plugin `{}`", plugin.name), sha256.clone());
            }
        }
        Ok(hashes)
    }
}
