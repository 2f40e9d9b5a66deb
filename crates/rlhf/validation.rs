//! Scores a model on the validation data.

use std::sync::Arc;

use anyhow::Result;
use rlhf_data::{Draws, Episode, Example, Tokenizer};
use rlhf_dist::Group;
use rlhf_model::Model;
use rlhf_rollout::rewards::{Rewards, Round};
use rlhf_rollout::{Dataset, Sampler, ValidationScores};
use rlhf_settings::Settings;
use rlhf_track::{Metrics, Sample};
use rlhf_train::{Evaluation, Objective};
use serde::{Deserialize, Serialize};

use crate::samples::{Dump, sample};

/// The fewest prompts whose first answers are kept.
const SAMPLES: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub struct Validation {
    pub metrics: Metrics,
    pub samples: Vec<Sample>,
}

pub struct Validator<'a> {
    pub data: Dataset,
    pub sampler: Sampler,
    pub settings: &'a Settings,
    pub world: Group,
    pub tokenizer: &'a Tokenizer,
    /// Whether a dump that is there already is a run's, and to be left alone.
    pub spares_dumps: bool,
}

impl<'a> Validator<'a> {
    /// By the objective's own measure, or else by the rewards of the policy's answers.
    pub fn evaluate(&self, objective: &mut dyn Objective, rewards: &mut Rewards, step: usize) -> Result<Validation> {
        let key = |row, sample| Draws::Validation.key(self.settings.seed, 0, row, sample);
        let episodes = |policy: &Model, examples: Result<Vec<Arc<Example>>>| match examples? {
            stored if self.data.is_offline => {
                stored.into_iter().map(|each| Episode::stored(each, self.tokenizer)).collect()
            }
            prompts => self.sampler.respond(policy, &prompts, key, "validating"),
        };
        let mut chunks = self.data.chunks();
        let mut next = |policy: &Model| chunks.next().map(|examples| episodes(policy, examples)).transpose();
        let Some(Evaluation { core, others }) = objective.evaluate(&mut next)? else {
            return self.validate(objective.policy(), rewards, step);
        };
        let mut metrics = Metrics::default();
        let name = self.settings.objective.command();
        metrics.set(format!("val-core/{name}/{}/mean@1", core.0), core.1);
        others.into_iter().for_each(|(other, value)| metrics.set(format!("val-aux/{name}/{other}/mean@1"), value));
        Ok(Validation { metrics, samples: Vec::new() })
    }

    /// Answers every row. The random numbers are the same each time, so that a change is the model's.
    pub fn validate(&self, model: &Model, rewards: &mut Rewards, step: usize) -> Result<Validation> {
        let (val, key) = (&self.settings.val, |row, sample| Draws::Validation.key(self.settings.seed, 0, row, sample));
        let mut scores = ValidationScores::new(self.sampler.n, &self.data);
        let mut samples = Vec::new();
        let mut turns = Vec::new();
        let mut round = Round::validation(&self.settings.reward, step, self.data.count() * self.sampler.n);
        let mut dump = Dump::create(&val.dump_dir, step, self.spares_dumps, self.world)?;
        for examples in self.data.chunks() {
            let mut batch = self.sampler.respond(model, &examples?, key, "validating")?;

            rewards.score(&mut batch, self.tokenizer, &mut round)?;
            turns.extend(batch.iter().filter_map(|episode| Some(episode.conversation.as_ref()?.num_turns() as f64)));
            for group in batch.chunk_by(|a, b| a.group == b.group) {
                scores.add(group);
                if samples.len() < val.show.max(SAMPLES) {
                    samples.push(sample("validation", &group[0], self.tokenizer)?);
                }
            }
            dump.iter_mut().try_for_each(|dump| dump.write(&batch, self.tokenizer))?;
        }
        dump.map(Dump::finish).transpose()?;
        let mut metrics = scores.metrics();
        metrics.summarise("val-aux/num_turns", &turns);
        if round.failed > 0 {
            metrics.set("val-aux/reward_failures", round.failed as f64);
        }
        Ok(Validation { metrics, samples })
    }
}
