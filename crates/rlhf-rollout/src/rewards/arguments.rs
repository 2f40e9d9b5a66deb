//! What a function or an endpoint is given for a response: the arguments of verl's `compute_score`.

use rlhf_data::{Episode, data_source};
use rlhf_settings::{EXPERIMENT, RewardManager, Settings};
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Arguments {
    manager: RewardManager,
    experiment: String,
}

impl Arguments {
    pub fn new(Settings { reward, trainer, .. }: &Settings) -> Self {
        let experiment = trainer.experiment.as_deref().unwrap_or(EXPERIMENT).into();
        Self { manager: reward.function.manager, experiment }
    }

    pub fn of(&self, episode: &Episode) -> Value {
        let row = &episode.example.row;
        json!({
            "data_source": data_source(row),
            "solution_str": episode.text,
            "ground_truth": row.typed_truth(),
            "extra_info": Some(row.extra_as_json()).filter(|extra| !extra.is_null()).unwrap_or(json!({})),
        })
    }

    /// With the keys that verl's reward manager adds to `extra_info`, for weights that are `steps` steps old.
    pub fn for_function(&self, episode: &Episode, steps: usize) -> Value {
        let added = match self.manager {
            RewardManager::Dapo => Vec::new(),
            RewardManager::Gdpo => vec![("experiment_name", json!(self.experiment))],
            RewardManager::Naive | RewardManager::None => vec![
                // The prompt is a turn, and the response another.
                ("num_turns", json!(2)),
                ("rollout_reward_scores", json!({})),
                ("turn_scores", json!([])),
                ("tool_rewards", json!([])),
                ("global_steps", json!(steps)),
                ("min_global_steps", json!(steps)),
                ("max_global_steps", json!(steps)),
            ],
        };
        let mut arguments = self.of(episode);
        if let Some(extra_info) = arguments["extra_info"].as_object_mut() {
            for (key, value) in added {
                if self.manager != RewardManager::None || !extra_info.contains_key(key) {
                    extra_info.insert(key.into(), value);
                }
            }
            if let Some(conversation) = &episode.conversation {
                extra_info.extend(conversation.extra_info.clone());
                extra_info.insert("num_turns".into(), conversation.num_turns().into());
                extra_info.insert("messages".into(), conversation.messages.clone().into());
            }
        }
        arguments
    }
}
