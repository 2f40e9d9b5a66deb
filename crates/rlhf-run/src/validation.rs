//! Scores a model on the validation data.

use std::sync::Arc;

use anyhow::Result;
use rlhf_data::{Episode, Example, RandomStream, Tokenizer};
use rlhf_dist::ProcessGroup;
use rlhf_model::Model;
use rlhf_rewards::{Rewards, ScoringRound};
use rlhf_rollout::{Dataset, Sampler, ValidationScores};
use rlhf_settings::Settings;
use rlhf_track::{Metrics, Sample};
use rlhf_train::{Evaluation, Objective};
use serde::{Deserialize, Serialize};

use crate::samples::{Dump, sample};

/// At least this many prompts have their first response kept in `samples.jsonl`.
const MIN_SAMPLES: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub struct Validation {
    pub metrics: Metrics,
    pub samples: Vec<Sample>,
}

pub struct Validator<'a> {
    pub data: Dataset,
    pub sampler: Sampler,
    pub settings: &'a Settings,
    pub world: ProcessGroup,
    pub tokenizer: &'a Tokenizer,
    /// Whether a dump that already exists may be a run's own, and must be left alone.
    pub keeps_existing_dumps: bool,
}

impl Validator<'_> {
    /// Validates by the objective's own loss if it has one, and otherwise by the rewards of the policy's responses.
    pub fn evaluate(&self, objective: &mut dyn Objective, rewards: &mut Rewards, step: usize) -> Result<Validation> {
        let key = |row, sample| RandomStream::Validation.key(self.settings.seed, 0, row, sample);
        let episodes = |policy: &Model, examples: Result<Vec<Arc<Example>>>| match examples? {
            stored if self.data.is_offline => {
                stored.into_iter().map(|each| Episode::stored(each, self.tokenizer)).collect()
            }
            prompts => self.sampler.sample_episodes(policy, &prompts, key, "validating"),
        };
        let mut chunks = self.data.chunks();
        let mut next = |policy: &Model| chunks.next().map(|examples| episodes(policy, examples)).transpose();
        let Some(Evaluation { core, others }) = objective.evaluate(&mut next)? else {
            return self.score_responses(objective.policy(), rewards, step);
        };
        let mut metrics = Metrics::default();
        let name = self.settings.objective.command();
        let (core_metric, core_value) = core;
        metrics.set(format!("val-core/{name}/{core_metric}/mean@1"), core_value);
        for (metric, value) in others {
            metrics.set(format!("val-aux/{name}/{metric}/mean@1"), value);
        }
        Ok(Validation { metrics, samples: Vec::new() })
    }

    /// Samples and scores responses to every row. Each validation uses the same random numbers, so that any change in
    /// the scores comes from the model.
    pub fn score_responses(&self, model: &Model, rewards: &mut Rewards, step: usize) -> Result<Validation> {
        let val = &self.settings.val;
        let key = |row, sample| RandomStream::Validation.key(self.settings.seed, 0, row, sample);
        let mut scores = ValidationScores::new(self.sampler.n, &self.data);
        let mut samples = Vec::new();
        let mut turns = Vec::new();
        let mut round = ScoringRound::validation(&self.settings.reward, step, self.data.count() * self.sampler.n);
        let mut dump = Dump::create(&val.dump_dir, step, self.keeps_existing_dumps, self.world)?;
        for examples in self.data.chunks() {
            let mut batch = self.sampler.at_step(step).sample_episodes(model, &examples?, key, "validating")?;

            rewards.score(&mut batch, self.tokenizer, &mut round)?;
            turns.extend(batch.iter().filter_map(|episode| Some(episode.conversation.as_ref()?.num_turns() as f64)));
            for group in batch.chunk_by(|a, b| a.group == b.group) {
                scores.add(group);
                if samples.len() < val.show.max(MIN_SAMPLES) {
                    samples.push(sample("validation", &group[0], self.tokenizer)?);
                }
            }
            if let Some(dump) = &mut dump {
                dump.write(&batch, self.tokenizer)?;
            }
        }
        if let Some(dump) = dump {
            dump.finish()?;
        }
        let mut metrics = scores.metrics();
        metrics.summarise("val-aux/num_turns", &turns);
        if round.failed > 0 {
            metrics.set("val-aux/reward_failures", round.failed as f64);
        }
        Ok(Validation { metrics, samples })
    }
}
