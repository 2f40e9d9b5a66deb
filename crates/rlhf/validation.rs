//! Scores a model on the validation data.

use anyhow::Result;
use rlhf_data::{Draws, Tokenizer};
use rlhf_dist::Group;
use rlhf_model::Model;
use rlhf_rollout::rewards::{Rewards, Round};
use rlhf_rollout::{Dataset, Sampler, ValidationScores};
use rlhf_settings::Settings;
use rlhf_track::{Metrics, Sample};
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
    /// Answers every row. The random numbers are the same each time, so that a change is the model's.
    pub fn validate(&self, model: &Model, rewards: &mut Rewards, step: usize) -> Result<Validation> {
        let (val, key) = (&self.settings.val, |row, sample| Draws::Validation.key(self.settings.seed, 0, row, sample));
        let (mut scores, mut samples) = (ValidationScores::new(self.sampler.n), Vec::new());
        let mut round = Round::validation(&self.settings.reward, step, self.data.count() * self.sampler.n);
        let mut dump = Dump::create(&val.dump_dir, step, self.spares_dumps, self.settings, self.world)?;
        for examples in self.data.chunks() {
            let mut batch = self.sampler.respond(model, &examples?, key, "validating")?;

            rewards.score(&mut batch, self.tokenizer, &mut round)?;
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
        if round.failed > 0 {
            metrics.set("val-aux/reward_failures", round.failed as f64);
        }
        Ok(Validation { metrics, samples })
    }
}
