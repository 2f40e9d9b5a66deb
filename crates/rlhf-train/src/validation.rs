//! Scores a model on the validation data, during training or as `rlhf eval`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rlhf_data::{Tokenizer, arithmetic};
use rlhf_model::Model;
use rlhf_track::{Metrics, console};

use crate::Draws;
use crate::dataset::Example;
use crate::job::Job;
use crate::policy::Responder;
use crate::report;
use crate::rewards::Rewards;
use crate::settings::{Inputs, Settings};
use crate::statistics::mean;

pub struct Validation {
    pub metrics: Metrics,
    /// For the first `val.show` rows.
    pub answers: Vec<Answer>,
}

pub struct Answer {
    pub prompt: String,
    pub response: String,
    pub score: f64,
}

/// Answers every row. The random numbers are the same each time, so that a change is the model's.
pub fn validate(
    model: &Model,
    examples: &[Example],
    rewards: &mut Rewards,
    settings: &Settings,
    tokenizer: &Tokenizer,
) -> Result<Validation> {
    let responder = Responder::for_validation(settings, tokenizer);
    let key = |row, sample| Draws::Validation.key(settings.seed, 0, row, sample);
    let mut batch = responder.respond(model, &examples.iter().collect::<Vec<_>>(), key, "validating")?;
    rewards.score(&mut batch, tokenizer)?;

    let mut columns: BTreeMap<(&str, &str), Vec<f64>> = BTreeMap::new();
    for trajectory in &batch {
        // As in verl, a bare score also counts as accuracy.
        let bare = trajectory.details.iter().next().is_none().then_some(("acc", trajectory.score));
        let details = trajectory.details.iter().filter(|(name, _)| *name != "reward");
        for (name, value) in [("reward", trajectory.score)].into_iter().chain(details).chain(bare) {
            columns.entry((trajectory.example.data_source(), name)).or_default().push(value);
        }
    }
    let mut metrics = Metrics::default();
    for (&(source, name), values) in &columns {
        let core = if columns.contains_key(&(source, "acc")) { "acc" } else { "reward" };
        let section = if name == core { "val-core" } else { "val-aux" };
        metrics.set(format!("{section}/{source}/{name}/mean@{}", responder.n), mean(values));
    }

    let mut answers = Vec::new();
    for trajectory in batch.iter().step_by(responder.n).take(settings.val.show) {
        let example = trajectory.example;
        let prompt = example
            .row
            .prompt
            .last()
            .map_or_else(|| tokenizer.decode(&example.prompt), |last| Ok(last.content.clone()))?;
        answers.push(Answer {
            prompt,
            response: tokenizer.decode(&trajectory.response.tokens)?,
            score: trajectory.score,
        });
    }
    Ok(Validation { metrics, answers })
}

/// `rlhf eval`
pub fn eval(inputs: &Inputs, as_json: bool) -> Result<()> {
    let mut job = Job::open(inputs)?;
    let examples = job.validation_data()?;
    ensure!(
        !examples.is_empty(),
        "there is no validation data; set data.val_files to a file, or to {}",
        arithmetic::TEST
    );
    let mut rewards = Rewards::start(&mut job.config, &job.registry, examples.iter())?;

    let responder = Responder::for_validation(&job.config.settings, &job.tokenizer);
    let sampling =
        ["rollout.n", "rollout.temperature", "rollout.top_k", "rollout.top_p", "rollout.recompute_log_probs"];
    job.config.set_aside(&sampling, "validation samples by the val.* settings");
    let unused = ["data.train_files", "data.train_max_samples", "val.every", "val.before_train"];
    let model = job.load_for_sampling(&responder, &examples, &unused)?;

    let validation = validate(&model, &examples, &mut rewards, &job.config.settings, &job.tokenizer)?;
    if as_json {
        console::result(serde_json::Value::Object(validation.metrics.to_json()));
    } else {
        report::answers(&[("answer", &validation)]);
        validation.metrics.iter().for_each(|(name, value)| console::result(format!("{name}  {value:.4}")));
    }
    Ok(())
}
