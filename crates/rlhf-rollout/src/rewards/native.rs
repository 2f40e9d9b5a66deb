//! Reward plugins: one that is named, or for each row the one that declares its `data_source`.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rlhf_core::{Needs, Response};
use rlhf_data::{Episode, Row, Tokenizer, data_source};
use rlhf_host::{Hung, Instance, Kind, Origin, Registry, Score};
use rlhf_settings::Settings;
use rlhf_track::console;

use super::sheet::{ANSWER, Scored, Sheet};

pub struct Native {
    pub instances: Vec<Instance>,
    /// For each data source, an index into `instances`; `None` if the one instance scores every row.
    by_source: Option<HashMap<String, usize>>,
    max_tokens: usize,
    timeout: f64,
}

impl Native {
    pub fn by_source(settings: &Settings) -> Self {
        let max_tokens = settings.data.max_response_length;
        let timeout = settings.reward.timeout;
        Self { instances: Vec::new(), by_source: Some(HashMap::new()), max_tokens, timeout }
    }

    pub fn named(instance: Instance, settings: &Settings) -> Self {
        Self { instances: vec![instance], by_source: None, ..Self::by_source(settings) }
    }

    fn index(&self, row: &Row) -> usize {
        self.by_source.as_ref().map_or(0, |by_source| by_source[data_source(row)])
    }

    /// The name of the plugin that a row's source picked.
    pub fn source_plugin(&self, row: &Row) -> Option<&String> {
        self.by_source.is_some().then(|| &self.instances[self.index(row)].descriptor().name)
    }

    /// Finds a row's reward, and checks that it can use the row's ground truth.
    pub fn admit(&mut self, row: &Row, registry: &Registry) -> Result<()> {
        let source = data_source(row);
        if let Some(by_source) = self.by_source.as_mut().filter(|known| !known.contains_key(source)) {
            let descriptor = registry.reward_for(source).with_context(|| {
                let rewards = registry.plugins().iter().filter(|plugin| plugin.kind == Kind::Reward);
                let names: Vec<&str> = rewards.map(|plugin| plugin.name.as_str()).collect();
                let cause = row.data_source.as_ref().map_or("it has no `data_source`".into(), |source| {
                    format!("no reward is known for the data_source `{}`", console::one_line(source, 100))
                });
                format!(
                    "{cause}; name a reward with --plugin (there are {}), or with reward.function.path",
                    names.join(", ")
                )
            })?;
            by_source.insert(source.into(), self.instances.len());
            let mut instance = Instance::create(descriptor, &[])?;
            instance.limit_calls(Duration::from_secs_f64(self.timeout), "reward.timeout")?;
            self.instances.push(instance);
        }
        let index = self.index(row);
        let reward = &mut self.instances[index];
        let truth = row.ground_truth.as_deref();
        ensure!(
            truth.is_some() || !reward.descriptor().needs(Needs::GROUND_TRUTH),
            "`reward_model.ground_truth` is null or missing, and the reward `{}` needs it",
            reward.descriptor().name
        );
        reward.check_truth(truth)
    }

    pub fn has_state(&mut self) -> Result<bool> {
        self.instances.iter_mut().try_fold(false, |has_state, reward| Ok(has_state || !reward.save()?.is_empty()))
    }

    pub fn score(&mut self, batch: &[&Episode], tokenizer: &Tokenizer, sheet: &Sheet) -> Result<()> {
        for (at, episode) in batch.iter().enumerate() {
            let row = &episode.example.row;
            let index = self.index(&episode.example.row);
            let reward = &mut self.instances[index];
            let is_built_in = !matches!(reward.descriptor().origin, Origin::File { .. });
            let own_text = is_built_in.then(|| episode.own_text(tokenizer)).transpose()?;
            let text = own_text.as_deref().unwrap_or(&episode.text);
            let outcome =
                match with_response(episode, text, tokenizer, self.max_tokens, |response| reward.score(response)) {
                    // A plugin runs in this process, so one that hangs cannot be started again.
                    Err(error) if error.is::<Hung>() => return Err(error.context(row.origin.to_string())),
                    outcome => outcome,
                };
            sheet.record(at, outcome.map(scored));
        }
        Ok(())
    }
}

fn scored(Score { score, details }: Score) -> Scored {
    let (answers, details): (Vec<_>, Vec<_>) =
        details.iter().map(|(name, value)| (name.to_owned(), value)).partition(|(name, _)| name == ANSWER);
    Scored { score, details, answer: answers.first().map(|(_, answer)| answer.to_string()), ..Scored::default() }
}

/// Lends `call` an episode as plugins see it.
pub fn with_response<T>(
    episode: &Episode,
    text: &str,
    tokenizer: &Tokenizer,
    max_tokens: usize,
    call: impl FnOnce(&Response) -> Result<T>,
) -> Result<T> {
    let Episode { example, tokens, mask, truncated, .. } = episode;
    let prompt = tokenizer.decode(&example.prompt)?;
    let mut response = Response::default();
    (response.prompt, response.text) = (&prompt, text);
    response.ground_truth = example.row.ground_truth.as_deref();
    response.data_source = data_source(&example.row);
    response.extra_json = example.row.extra_info.as_deref().unwrap_or("null");
    (response.tokens, response.mask) = (tokens, mask);
    (response.max_tokens, response.truncated) = (max_tokens, *truncated);
    call(&response)
}
