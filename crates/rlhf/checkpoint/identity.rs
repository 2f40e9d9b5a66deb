//! What makes a run the same run: its settings, and the contents of its data and models.

use std::collections::BTreeMap;

use rlhf_host::Spec;
use rlhf_settings::{Section, Settings, is_within};
use rlhf_track::secrets::may_agree;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What may change when a run is resumed: its length, where it runs, and what changes nothing that it has learned.
const FREE: &str = "device precision gpu rollout.gpu_memory_utilization reference.param_offload actor.param_offload \
    actor.optimizer_offload critic.param_offload critic.optimizer_offload trainer checkpoint plugins.parallel \
    val.every val.before_train val.show val.dump_dir rollout.dump_dir actor.max_tokens actor.micro_batch_size \
    actor.recompute critic.max_tokens critic.micro_batch_size critic.recompute rollout.max_sequences rollout.cache_gb \
    model.share_prefixes reward.timeout reward.max_failed reward.workers reward.http.batch_size reward.http.retries \
    reward.function.python guard.max_nonfinite guard.max_kl guard.min_entropy_ratio guard.max_rollbacks \
    guard.max_truncated guard.max_growth guard.critic_patience guard.max_size_ratio guard.min_sample_size \
    reward.failure_score reward.function.import_timeout teacher.param_offload rollout.max_episodes \
    rollout.timeout rollout.python reward.function.concurrency reward.judge.url reward.judge.key_env \
    reward.judge.concurrency reward.judge.retries actor.hold critic.hold";
/// A setting that every run stores, but for those of release 0.1.0.
const AFTER_0_1_0: &str = "model.lora_adapter";

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub settings: BTreeMap<String, Value>,
    /// For each setting that names data or a model, a hash of what it held. Files may move, but not change.
    pub contents: BTreeMap<String, String>,
    /// The hash of each plugin library, and of the reward's and the task's own files.
    pub code: BTreeMap<String, String>,
    /// As [`Config::corrected`](rlhf_settings::Config::corrected). The same command must resume an older run.
    #[serde(skip)]
    pub corrected: Vec<&'static str>,
}

impl Identity {
    pub fn token_budget(&self) -> Option<usize> {
        self.settings.get("actor.max_tokens")?.as_u64().map(|tokens| tokens as usize).filter(|&tokens| tokens > 0)
    }

    /// Whether a learner reduced its gradients after every pass, where it could have held them.
    pub fn held_nothing(&self) -> bool {
        self.settings.get("actor.hold").is_some_and(|hold| hold == "nothing")
    }

    /// The settings whose data or model is not what it was.
    pub fn changed_contents<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a String> {
        changed(&self.contents, &earlier.contents)
    }

    pub fn changed_code<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a String> {
        changed(&self.code, &earlier.code)
    }

    /// Each setting that differs and is not free to, with a description.
    pub fn changed_settings(&self, earlier: &Self) -> impl Iterator<Item = (String, String)> {
        self.differences(earlier).into_iter().filter(|(key, _)| !self.is_corrected(key, earlier))
    }

    /// The same for those that differ only because verl's keys are now read as verl reads them.
    pub fn corrected_settings(&self, earlier: &Self) -> impl Iterator<Item = (String, String)> {
        self.differences(earlier).into_iter().filter(|(key, _)| self.is_corrected(key, earlier))
    }

    fn is_corrected(&self, key: &str, earlier: &Self) -> bool {
        !earlier.settings.contains_key(AFTER_0_1_0) && self.corrected.iter().any(|section| is_within(key, section))
    }

    /// A setting that a run lacks, because it had no use for it or is older than it, counts as its default.
    fn differences(&self, earlier: &Self) -> Vec<(String, String)> {
        let mut changes = Vec::new();
        let is_by_contents = |key: &str| {
            let [now, then] = [self, earlier].map(|run| run.contents.contains_key(key));
            (now && then) || key == "data.val_files"
        };
        for entry in Settings::default().entries() {
            let [now, then] = [self, earlier].map(|run| run.settings.get(&entry.key).unwrap_or(&entry.value));
            let is_free = FREE.split_whitespace().any(|free| is_within(&entry.key, free)) || is_by_contents(&entry.key);
            let is_same = if entry.key.starts_with("plugins.") {
                now == then || are_same_plugins(now, then)
            } else {
                may_agree(now, then)
            };
            if !is_free && !is_same {
                changes.push((entry.key.clone(), format!("{}={then} where this one has {now}", entry.key)));
            }
        }
        changes
    }
}

fn changed<'a>(
    now: &'a BTreeMap<String, String>,
    then: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = &'a String> {
    now.iter().filter(|(key, hash)| then.get(*key).is_some_and(|earlier| earlier != *hash)).map(|(key, _)| key)
}

/// A library may have moved, and a later version of a plugin may have further parameters.
fn are_same_plugins(now: &Value, then: &Value) -> bool {
    let [now, then] = [now, then].map(|value| {
        let texts = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        texts.iter().map(|text| text.as_str()?.parse().ok()).collect::<Option<Vec<Spec>>>()
    });
    let is_same = |(now, then): (&Spec, &Spec)| {
        let is_kept = |(name, then): &(String, String)| {
            now.params
                .iter()
                .any(|(other, now)| other == name && may_agree(&now.as_str().into(), &then.as_str().into()))
        };
        now.name == then.name && then.params.iter().all(is_kept)
    };
    now.zip(then).is_some_and(|(now, then)| now.len() == then.len() && now.iter().zip(&then).all(is_same))
}
