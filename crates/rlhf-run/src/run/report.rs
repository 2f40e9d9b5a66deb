//! What a run prints: a line for each step, responses from validation, and its closing summary.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use rlhf_settings::Settings;
use rlhf_track::console::{self, duration, one_line};
use rlhf_track::{METRICS, Metrics, report};

use crate::checkpoint::{self, Best, State};
use crate::folder::{CONFIG, MODEL};
use crate::validation::Validation;

const WIDTH: usize = 100;

/// The metrics on a step's line, each with its label and its decimal places.
const STEP_COLUMNS: [(&str, &str, usize); 9] = [
    ("actor/loss", "loss", 4),
    ("rewards/accuracies", "accuracy", 3),
    ("critic/score/mean", "reward", 3),
    ("actor/kl_loss", "kl", 4),
    ("actor/reward_kl_penalty", "reward kl", 4),
    ("actor/entropy", "entropy", 3),
    ("critic/vf_loss", "value loss", 3),
    ("rollout_corr/rollout_is_eff_sample_size", "sample size", 2),
    ("response_length/mean", "length", 1),
];

pub(super) fn step(step: usize, total_steps: usize, metrics: &Metrics, seconds_left: Option<f64>) {
    let mut parts = vec![format!("step {step:>width$}/{total_steps}", width = total_steps.to_string().len())];
    // A policy loss says little about progress, so a run that has rewards shows those instead.
    let has_rewards = metrics.get("critic/score/mean").is_some();
    for (name, label, decimals) in STEP_COLUMNS {
        if let Some(value) = metrics.get(name)
            && !(has_rewards && name == "actor/loss")
        {
            parts.push(format!("{label} {value:.decimals$}"));
        }
    }
    parts.extend(metrics.get("timing_s/step").map(duration));
    parts.extend(seconds_left.map(|seconds| format!("({} left)", duration(seconds))));
    parts.extend(core_scores(metrics).map(|(name, score)| format!("| validation {name} {score:.3}")));
    console::result(parts.join("  "));
}

/// Returns each data source's main validation metric, named as in `arithmetic/acc`.
fn core_scores(metrics: &Metrics) -> impl Iterator<Item = (String, f64)> {
    let short = |name: &str| Some(one_line(name.strip_prefix("val-core/")?.rsplit_once('/')?.0, WIDTH));
    metrics.core_scores().filter_map(move |(name, score)| Some((short(name)?, score)))
}

/// Prints the first `show` prompts, each with its response in every labelled validation.
fn answers(validations: &[(&str, &Validation)], show: usize) {
    let Some((_, first)) = validations.first() else { return };
    for prompt in first.samples.iter().take(show).map(|sample| &sample.prompt) {
        console::result(one_line(prompt, WIDTH));
        for (label, validation) in validations {
            if let Some(sample) = validation.samples.iter().find(|sample| sample.prompt == *prompt) {
                console::result(format!("  {label:<6} {:>5.2}  {}", sample.score, one_line(&sample.response, WIDTH)));
            }
        }
    }
}

pub fn validation(validation: &Validation, show: usize) {
    answers(&[("answer", validation)], show);
    for (name, value) in validation.metrics.iter() {
        console::result(format!("{}  {value:.4}", one_line(name, 200)));
    }
}

fn before_and_after(before: Option<&Validation>, after: Option<&Validation>, show: usize) {
    let validations: Vec<_> =
        [("before", before), ("after", after)].into_iter().filter_map(|(label, at)| Some((label, at?))).collect();
    answers(&validations, show);
    if let (Some(before), Some(after)) = (before, after) {
        for (name, after) in core_scores(&after.metrics) {
            if let Some((_, before)) = core_scores(&before.metrics).find(|(other, _)| *other == name) {
                console::result(format!("validation {name}: {before:.3} before, {after:.3} after"));
            }
        }
    }
}

/// Prints what came of a run, where its files are, and what to do next.
pub(super) fn closing(run: &Path, state: &State, settings: &Settings, time: Duration) {
    let journal = &state.journal;
    before_and_after(journal.first_validation.as_ref(), journal.last_validation.as_ref(), settings.val.show);
    console::result(format!("Trained in {}.", duration(time.as_secs_f64())));
    let print = |label: &str, text: &dyn Display| console::result(format!("  {label:<13}{text}"));
    print("model", &run.join(MODEL).display());
    print("report", &run.join(report::FILE).display());
    print("metrics", &run.join(METRICS).display());
    if let Some(Best { step, score, .. }) = &journal.best {
        let model = checkpoint::path(run, *step).join("actor");
        print("best model", &format!("{}, which scored {score:.3}", model.display()));
    }
    if settings.has_validation_data() {
        print("to score it", &format!("rlhf eval {}", quoted(run)));
    }
    if settings.checkpoint.at_end {
        let command = settings.objective.command();
        let config = quoted(&run.join(CONFIG));
        let steps = 2 * state.position.step;
        print("to go on", &format!("rlhf {command} {config} --out {} trainer.steps={steps}", quoted(run)));
    }
}

/// Quotes a path, so that the command that holds it can be pasted into a shell.
fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    shlex::try_quote(&text).unwrap_or(text.clone()).into_owned()
}
