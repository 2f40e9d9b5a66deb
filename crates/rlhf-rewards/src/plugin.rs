//! Rewards from plugins: either one named plugin, or for each row the plugin that declares the row's `data_source`.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rlhf_core::{Needs, Response};
use rlhf_data::{Episode, Row, Tokenizer, data_source};
use rlhf_host::{Instance, Kind, PluginOrigin, PluginScore, PluginTimeout, Registry};
use rlhf_settings::Settings;
use rlhf_track::console;

use crate::outcomes::{ANSWER_KEY, Outcomes, RewardOutput};

pub struct PluginReward {
    pub(crate) instances: Vec<Instance>,
    /// The index into `instances` for each data source. It is `None` if one named plugin scores every row.
    instance_by_source: Option<HashMap<String, usize>>,
    max_response_length: usize,
    timeout_seconds: f64,
}

impl PluginReward {
    /// Creates a reward that picks each row's plugin by its `data_source`.
    pub fn by_source(settings: &Settings) -> Self {
        Self {
            instances: Vec::new(),
            instance_by_source: Some(HashMap::new()),
            max_response_length: settings.data.max_response_length,
            timeout_seconds: settings.reward.timeout,
        }
    }

    /// Creates a reward that scores every row with `instance`.
    pub fn named(instance: Instance, settings: &Settings) -> Self {
        Self { instances: vec![instance], instance_by_source: None, ..Self::by_source(settings) }
    }

    fn instance_index(&self, row: &Row) -> usize {
        match &self.instance_by_source {
            Some(indices) => indices[data_source(row)],
            None => 0,
        }
    }

    /// Returns the name of the row's plugin, if plugins are picked by data source.
    pub(crate) fn plugin_for_data_source(&self, row: &Row) -> Option<&String> {
        self.instance_by_source.is_some().then(|| &self.instances[self.instance_index(row)].descriptor().name)
    }

    /// Starts the plugin for a row if necessary, and checks that the plugin can use the row's ground truth.
    pub fn register_row(&mut self, row: &Row, registry: &Registry) -> Result<()> {
        let source = data_source(row);
        if let Some(indices) = &mut self.instance_by_source
            && !indices.contains_key(source)
        {
            let descriptor = registry.reward_for(source).with_context(|| no_reward_message(row, registry))?;
            indices.insert(source.into(), self.instances.len());
            let mut instance = Instance::create(descriptor, &[])?;
            instance.set_timeout(Duration::from_secs_f64(self.timeout_seconds), "reward.timeout")?;
            self.instances.push(instance);
        }
        let index = self.instance_index(row);
        let instance = &mut self.instances[index];
        let ground_truth = row.ground_truth.as_deref();
        ensure!(
            ground_truth.is_some() || !instance.descriptor().needs(Needs::GROUND_TRUTH),
            "`reward_model.ground_truth` is null or missing, and the reward `{}` needs it",
            instance.descriptor().name
        );
        instance.check_truth(ground_truth)
    }

    /// Whether any of the plugins has state to checkpoint.
    pub(crate) fn has_state(&mut self) -> Result<bool> {
        for instance in &mut self.instances {
            if !instance.save()?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(crate) fn score(&mut self, episodes: &[&Episode], tokenizer: &Tokenizer, outcomes: &Outcomes) -> Result<()> {
        for (index, episode) in episodes.iter().enumerate() {
            let row = &episode.example.row;
            let instance_index = self.instance_index(row);
            let instance = &mut self.instances[instance_index];
            // Built-in rules read only what the policy wrote, and not the results of its tools.
            let is_built_in = !matches!(instance.descriptor().origin, PluginOrigin::File { .. });
            let policy_text = if is_built_in { Some(episode.generated_text(tokenizer)?) } else { None };
            let text = policy_text.as_deref().unwrap_or(&episode.text);
            let max_length = self.max_response_length;
            match with_plugin_response(episode, text, tokenizer, max_length, |response| instance.score(response)) {
                // A plugin runs in this process, so one that hangs cannot be restarted.
                Err(error) if error.is::<PluginTimeout>() => return Err(error.context(row.origin.to_string())),
                outcome => outcomes.record(index, outcome.map(reward_output)),
            }
        }
        Ok(())
    }
}

fn no_reward_message(row: &Row, registry: &Registry) -> String {
    let cause = match &row.data_source {
        Some(source) => format!("no reward is known for the data_source `{}`", console::one_line(source, 100)),
        None => "it has no `data_source`".into(),
    };
    let rewards = registry.plugins().iter().filter(|plugin| plugin.kind == Kind::Reward);
    let names: Vec<&str> = rewards.map(|plugin| plugin.name.as_str()).collect();
    format!("{cause}; name a reward with --plugin (there are {}), or with reward.function.path", names.join(", "))
}

fn reward_output(score: PluginScore) -> RewardOutput {
    let mut output = RewardOutput { score: score.score, ..RewardOutput::default() };
    for (name, value) in score.details.iter() {
        if name != ANSWER_KEY {
            output.details.push((name.to_owned(), value));
        } else if output.answer.is_none() {
            output.answer = Some(value.to_string());
        }
    }
    output
}

/// Calls `call` with an episode in the form that plugins take, with `text` as the response's text.
pub(crate) fn with_plugin_response<T>(
    episode: &Episode,
    text: &str,
    tokenizer: &Tokenizer,
    max_response_length: usize,
    call: impl FnOnce(&Response) -> Result<T>,
) -> Result<T> {
    let row = &episode.example.row;
    let prompt = tokenizer.decode(&episode.example.prompt)?;
    let mut response = Response::default();
    response.prompt = &prompt;
    response.text = text;
    response.ground_truth = row.ground_truth.as_deref();
    response.data_source = data_source(row);
    response.extra_json = row.extra_info.as_deref().unwrap_or("null");
    response.tokens = &episode.tokens;
    response.mask = &episode.mask;
    response.max_tokens = max_response_length;
    response.truncated = episode.truncated;
    call(&response)
}
