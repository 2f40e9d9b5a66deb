//! Hashes a plan's data, models and code, by which a later command knows its run again.

use std::collections::BTreeMap;

use anyhow::Result;
use rlhf_data::sha256_of_file;
use rlhf_host::Origin;

use super::Plan;
use super::adapter::fingerprint;
use super::pretrained::Pretrained;
use super::recipe::Others;
use crate::checkpoint::Identity;

impl Plan {
    pub fn identity(&mut self) -> Result<Identity> {
        let mut contents = BTreeMap::new();
        for (key, data) in [("data.train_files", Some(&self.train)), ("data.val_files", self.val.as_ref())] {
            contents.extend(data.map(|data| (key.to_owned(), data.fingerprint().to_owned())));
            contents.extend(data.map(|data| (format!("{key} (its tools)"), data.tools_fingerprint().to_owned())));
        }
        let Self { job, others: Others { critic, reference, teacher }, rewards, .. } = &*self;
        let templates = match self.settings().data.chat_template {
            Some(_) => "data.chat_template",
            None => "model.path (its templates or end tokens)",
        };
        contents.insert(templates.into(), job.tokenizer.fingerprint().into());
        for (key, hash) in [
            ("model.path", Some(job.actor.files.fingerprint())),
            ("model.lora_adapter", job.actor.adapter.as_ref().map(|_| job.actor.fingerprint())),
            ("critic.path", critic.as_ref().map(Pretrained::fingerprint)),
            ("reference.path", reference.as_ref().map(Pretrained::fingerprint)),
            ("teacher.path", teacher.as_ref().map(Pretrained::fingerprint)),
            (
                "reward.model.path",
                rewards.learned().map(|learned| fingerprint(&learned.files, learned.adapter.as_ref())),
            ),
        ] {
            contents.extend(hash.transpose()?.map(|hash| (key.to_owned(), hash)));
        }

        let (settings, mut code): (BTreeMap<_, _>, _) =
            (self.job.config.in_force().into_iter().collect(), BTreeMap::new());
        for (label, path) in self.rewards.files() {
            code.insert(label, sha256_of_file(path)?);
        }
        for path in self.job.task.iter().flat_map(|task| &task.files) {
            code.insert(
                format!("the task's {}", path.file_name().unwrap_or_default().display()),
                sha256_of_file(path)?,
            );
        }
        for (_, instance) in self.plugins() {
            if let Origin::File { sha256, .. } = &instance.descriptor().origin {
                code.insert(format!("the plugin `{}`", instance.descriptor().name), sha256.clone());
            }
        }
        Ok(Identity { settings, contents, code, corrected: self.job.config.corrected().into() })
    }
}
