//! Scores a model on the validation data, during training or as `rlhf eval`.

use anyhow::{Context, Result};
use rlhf_data::Tokenizer;
use rlhf_model::Model;
use rlhf_track::{Metrics, Sample, console};
use serde::{Deserialize, Serialize};

use crate::checkpoint::Start;
use crate::dataset::{Dataset, Use};
use crate::job::Job;
use crate::plan::Plan;
use crate::policy::Responder;
use crate::rewards::{Rewards, Round};
use crate::samples::{Dump, sample};
use crate::scores::Scores;
use crate::settings::{Inputs, Settings};
use crate::{Draws, folder, report};

/// The fewest prompts whose first answers are kept.
const SAMPLES: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub struct Validation {
    pub metrics: Metrics,
    pub samples: Vec<Sample>,
}

pub struct Validator<'a> {
    pub data: Dataset,
    pub responder: Responder,
    pub settings: &'a Settings,
    pub tokenizer: &'a Tokenizer,
}

impl<'a> Validator<'a> {
    pub fn new(data: Dataset, job: &'a Job) -> Self {
        let (settings, tokenizer) = (&job.config.settings, &job.tokenizer);
        Self { data, responder: Responder::for_validation(job), settings, tokenizer }
    }

    /// Answers every row. The random numbers are the same each time, so that a change is the model's.
    pub fn validate(&self, model: &Model, rewards: &mut Rewards, step: usize) -> Result<Validation> {
        let (val, key) = (&self.settings.val, |row, sample| Draws::Validation.key(self.settings.seed, 0, row, sample));
        let (mut scores, mut samples) = (Scores::new(self.responder.n), Vec::new());
        let mut round = Round::validation(&self.settings.reward, step, self.data.count() * self.responder.n);
        let mut dump = Dump::create(&val.dump_dir, step, self.settings)?;
        for examples in self.data.chunks() {
            let mut batch = self.responder.respond(model, &examples?, key, "validating")?;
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

/// `rlhf train val.only=true`: scores the checkpoint that the run would resume from, and writes nothing.
pub fn validate_only(mut plan: Plan) -> Result<()> {
    plan.announce()?;
    let latest = Start::latest(folder::named(plan.settings()).as_deref(), &plan)?;
    let (mut model, mut step) = (plan.load_actor()?, 0);
    if let Some(checkpoint) = latest {
        console::note(format!("Validating {}", checkpoint.path.display()));
        model.load_trained(&checkpoint.path.join("actor"))?;
        step = checkpoint.state.position.step;
    }
    let data = plan.val.context("there is no validation data")?;
    let validation = Validator::new(data, &plan.job).validate(&model, &mut plan.rewards, step)?;
    report::validation(&validation, plan.job.config.settings.val.show);
    Ok(())
}

/// `rlhf eval`
pub fn eval(inputs: &Inputs, as_json: bool) -> Result<()> {
    let mut job = Job::open(inputs)?;
    let data = job.data(Use::Validation)?;
    let mut rewards = Rewards::start(&mut job.config, &job.registry, &job.cluster.kernels, &[&data])?;

    let sampling =
        ["rollout.n", "rollout.temperature", "rollout.top_k", "rollout.top_p", "rollout.recompute_log_probs"];
    job.config.set_aside(&sampling, "validation samples by the val.* settings");
    let unused = ["data.train_files", "data.train_max_samples", "val.every", "val.before_train"];
    let model = job.load_for_sampling(job.config.settings.val.n, &data, &rewards, &unused)?;

    let validation = Validator::new(data, &job).validate(&model, &mut rewards, 0)?;
    if as_json {
        console::result(serde_json::Value::Object(validation.metrics.to_json()));
    } else {
        report::validation(&validation, job.config.settings.val.show);
    }
    Ok(())
}
