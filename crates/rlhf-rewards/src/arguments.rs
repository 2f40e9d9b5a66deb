//! Builds the arguments of verl's `compute_score`, which reward functions and endpoints get for each response.

use rlhf_data::{Episode, data_source};
use rlhf_settings::{EXPERIMENT, RewardManager, Settings};
use serde_json::{Value, json};

/// Returns the four arguments of `compute_score`, as the row and the response have them.
pub fn compute_score_arguments(episode: &Episode) -> Value {
    let row = &episode.example.row;
    let extra_info = match row.extra_as_json() {
        Value::Null => json!({}),
        extra_info => extra_info,
    };
    json!({
        "data_source": data_source(row),
        "solution_str": episode.text,
        "ground_truth": row.typed_truth(),
        "extra_info": extra_info,
    })
}

/// Adds the keys to `extra_info` that verl's reward managers add.
pub struct ManagerKeys {
    manager: RewardManager,
    experiment: String,
}

impl ManagerKeys {
    pub fn new(settings: &Settings) -> Self {
        let experiment = settings.trainer.experiment.as_deref().unwrap_or(EXPERIMENT).into();
        Self { manager: settings.reward.function.manager, experiment }
    }

    /// `policy_steps` is the number of training steps that the policy had taken when it sampled the episode.
    pub fn add_to(&self, extra_info: &mut Value, episode: &Episode, policy_steps: usize) {
        let Some(extra_info) = extra_info.as_object_mut() else { return };
        let keys = match self.manager {
            RewardManager::Dapo => Vec::new(),
            RewardManager::Gdpo => vec![("experiment_name", json!(self.experiment))],
            RewardManager::Naive | RewardManager::None => vec![
                // verl counts the prompt and the response as one turn each.
                ("num_turns", json!(2)),
                ("rollout_reward_scores", json!({})),
                ("turn_scores", json!([])),
                ("tool_rewards", json!([])),
                ("global_steps", json!(policy_steps)),
                ("min_global_steps", json!(policy_steps)),
                ("max_global_steps", json!(policy_steps)),
            ],
        };
        for (key, value) in keys {
            // A named manager overwrites the row's own keys, as it does in verl.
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
}
