//! Scores responses with the reward that was named, or else the one for each row's `data_source`, and shapes them.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use rlhf_core::{Needs, Response};
use rlhf_data::Tokenizer;
use rlhf_host::{Instance, Kind, Registry};
use rlhf_track::Metrics;

use crate::dataset::Example;
use crate::plugins::start_all;
use crate::settings::Config;
use crate::trajectory::Trajectory;

pub struct Rewards {
    pub instances: Vec<Instance>,
    /// For each data source, an index into `instances`.
    by_source: HashMap<String, usize>,
    max_tokens: usize,
}

impl Rewards {
    /// Starts the rewards that `examples` need, and checks that each row can be scored.
    pub fn start<'a>(
        config: &mut Config,
        registry: &Registry,
        examples: impl Iterator<Item = &'a Example>,
    ) -> Result<Self> {
        let instances = start_all(config, registry, "reward")?;
        let is_named = !instances.is_empty();
        let mut rewards =
            Self { instances, by_source: HashMap::new(), max_tokens: config.settings.data.max_response_length };
        for example in examples.filter(|example| example.row.reward.is_none()) {
            rewards.admit(example, (!is_named).then_some(registry)).with_context(|| example.row.origin.to_string())?;
        }
        if rewards.by_source.is_empty() {
            rewards.instances.clear();
            config.set_aside(&["plugins.reward"], "every row has a stored reward");
        }
        Ok(rewards)
    }

    /// Finds a row's reward in `registry`, or with none takes the named one.
    fn admit(&mut self, example: &Example, registry: Option<&Registry>) -> Result<()> {
        let source = example.data_source();
        if !self.by_source.contains_key(source) {
            if let Some(registry) = registry {
                let descriptor = registry.reward_for(source).with_context(|| {
                    let rewards = registry.plugins().iter().filter(|plugin| plugin.kind == Kind::Reward);
                    let names: Vec<&str> = rewards.map(|plugin| plugin.name.as_str()).collect();
                    let cause = example.row.data_source.as_ref().map_or("it has no `data_source`".into(), |source| {
                        format!("no reward is known for the data_source `{source}`")
                    });
                    format!("{cause}; name a reward with --plugin (there are {})", names.join(", "))
                })?;
                self.instances.push(Instance::create(descriptor, &[])?);
            }
            self.by_source.insert(source.into(), self.instances.len() - 1);
        }
        let reward = &mut self.instances[self.by_source[source]];
        let (plugin, truth) = (reward.descriptor(), example.row.ground_truth.as_deref());
        ensure!(
            truth.is_some() || !plugin.needs(Needs::GROUND_TRUTH),
            "`reward_model.ground_truth` is null or missing, and the reward `{}` needs it",
            plugin.name
        );
        reward.check_truth(truth)
    }

    /// Sets each trajectory's score and details. A stored reward is used as it is.
    pub fn score(&mut self, batch: &mut [Trajectory], tokenizer: &Tokenizer) -> Result<()> {
        for trajectory in batch {
            if let Some(stored) = trajectory.example.row.reward {
                trajectory.score = stored;
                continue;
            }
            let reward = &mut self.instances[self.by_source[trajectory.example.data_source()]];
            let scored = with_response(trajectory, tokenizer, self.max_tokens, |response| reward.score(response))?;
            (trajectory.score, trajectory.details) = (scored.score, scored.details);
        }
        Ok(())
    }

    /// Puts each score on its token and runs the shapers. Logs what each adds to a response, on average.
    pub fn shape(
        &self,
        batch: &mut [Trajectory],
        shapers: &mut [Instance],
        tokenizer: &Tokenizer,
        metrics: &mut Metrics,
    ) -> Result<()> {
        let (count, total) =
            (batch.len() as f64, |rewards: &[f32]| rewards.iter().copied().map(f64::from).sum::<f64>());
        for trajectory in batch {
            let (mut rewards, mut changes) = (vec![0.0; trajectory.length()], Vec::new());
            with_response(trajectory, tokenizer, self.max_tokens, |response| {
                rewards[response.last_token()] = trajectory.score as f32;
                for shaper in shapers.iter_mut() {
                    let before = total(&rewards);
                    shaper.shape(response, &mut rewards)?;
                    changes.push(total(&rewards) - before);
                }
                Ok(())
            })?;
            trajectory.rewards = rewards;
            for (shaper, change) in shapers.iter().zip(changes) {
                trajectory.details.add(&shaper.descriptor().name, change);
                metrics.add(format!("shaper/{}", shaper.descriptor().name), change / count);
            }
        }
        Ok(())
    }
}

/// Lends `call` a trajectory as plugins see it, and names its row in any error.
fn with_response<T>(
    trajectory: &Trajectory,
    tokenizer: &Tokenizer,
    max_tokens: usize,
    call: impl FnOnce(&Response) -> Result<T>,
) -> Result<T> {
    let Trajectory { example, response: stored, .. } = trajectory;
    let (prompt, text) = (tokenizer.decode(&example.prompt)?, tokenizer.decode(&stored.tokens)?);
    let mut response = Response::default();
    (response.prompt, response.text) = (&prompt, &text);
    response.ground_truth = example.row.ground_truth.as_deref();
    response.data_source = example.data_source();
    response.extra_json = example.row.extra_info.as_deref().unwrap_or("null");
    (response.tokens, response.mask) = (&stored.tokens, &stored.mask);
    (response.max_tokens, response.truncated) = (max_tokens, stored.truncated);
    call(&response).with_context(|| example.row.origin.to_string())
}
