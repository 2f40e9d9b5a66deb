//! What a run prints: a line for each step, answers from validation, and its closing summary.

use std::path::Path;
use std::time::Duration;

use rlhf_settings::Settings;
use rlhf_track::console::{self, duration, one_line};
use rlhf_track::{METRICS, Metrics, report};

use crate::checkpoint::{self, Best, Journal};
use crate::folder::{CONFIG, MODEL};
use crate::validation::Validation;

const WIDTH: usize = 100;

pub fn step(step: usize, total_steps: usize, metrics: &Metrics, seconds_left: Option<f64>) {
    let is_scored = metrics.get("critic/score/mean").is_some();
    let shown = [
        ("loss", if is_scored { "" } else { "actor/loss" }, 4),
        ("accuracy", "rewards/accuracies", 3),
        ("reward", "critic/score/mean", 3),
        ("kl", "actor/kl_loss", 4),
        ("reward kl", "actor/reward_kl_penalty", 4),
        ("entropy", "actor/entropy", 3),
        ("value loss", "critic/vf_loss", 3),
        ("sample size", "rollout_corr/rollout_is_eff_sample_size", 2),
        ("length", "response_length/mean", 1),
    ];
    let mut parts = vec![format!("step {step:>width$}/{total_steps}", width = total_steps.to_string().len())];
    parts.extend(
        shown.iter().filter_map(|&(label, name, digits)| Some(format!("{label} {:.digits$}", metrics.get(name)?))),
    );
    parts.extend(metrics.get("timing_s/step").map(duration));
    parts.extend(seconds_left.map(|seconds| format!("({} left)", duration(seconds))));
    parts.extend(core_scores(metrics).map(|(name, score)| format!("| validation {name} {score:.3}")));
    console::result(parts.join("  "));
}

/// Each data source's main validation metric, named as in `arithmetic/acc`.
fn core_scores(metrics: &Metrics) -> impl Iterator<Item = (String, f64)> {
    let short = |name: &str| Some(one_line(name.strip_prefix("val-core/")?.rsplit_once('/')?.0, WIDTH));
    metrics.core_scores().filter_map(move |(name, score)| Some((short(name)?, score)))
}

/// The first `show` prompts with their answers at each of the labelled times.
fn answers(times: &[(&str, &Validation)], show: usize) {
    let Some((_, first)) = times.first() else { return };
    for prompt in first.samples.iter().take(show).map(|sample| &sample.prompt) {
        console::result(one_line(prompt, WIDTH));
        for (label, validation) in times {
            if let Some(sample) = validation.samples.iter().find(|sample| sample.prompt == *prompt) {
                console::result(format!("  {label:<6} {:>5.2}  {}", sample.score, one_line(&sample.response, WIDTH)));
            }
        }
    }
}

pub fn validation(validation: &Validation, show: usize) {
    answers(&[("answer", validation)], show);
    validation.metrics.iter().for_each(|(name, value)| console::result(format!("{}  {value:.4}", one_line(name, 200))));
}

fn before_and_after(before: Option<&Validation>, after: Option<&Validation>, show: usize) {
    let times: Vec<_> =
        [("before", before), ("after", after)].into_iter().filter_map(|(label, at)| Some((label, at?))).collect();
    answers(&times, show);
    if let (Some(before), Some(after)) = (before, after) {
        for (name, after) in core_scores(&after.metrics) {
            if let Some((_, before)) = core_scores(&before.metrics).find(|(other, _)| *other == name) {
                console::result(format!("validation {name}: {before:.3} before, {after:.3} after"));
            }
        }
    }
}

/// What came of a run, where everything is, and what to do next.
pub fn closing(run: &Path, journal: &Journal, settings: &Settings, time: Duration) {
    before_and_after(journal.first_validation.as_ref(), journal.last_validation.as_ref(), settings.val.show);
    let at = |name: &str| run.join(name).display().to_string();
    let mut lines = vec![("model", at(MODEL)), ("report", at(report::FILE)), ("metrics", at(METRICS))];
    if let Some(Best { step, score, .. }) = &journal.best {
        lines.push((
            "best model",
            format!("{}, which scored {score:.3}", checkpoint::path(run, *step).join("actor").display()),
        ));
    }
    if !settings.data.val_files.is_empty() {
        lines.push(("to score it", format!("rlhf eval {}", run.display())));
    }
    if settings.checkpoint.at_end {
        lines.push(("to go on", format!("rlhf train {} --out {} trainer.steps=MORE", at(CONFIG), run.display())));
    }
    console::result(format!("Trained in {}.", duration(time.as_secs_f64())));
    lines.into_iter().for_each(|(label, line)| console::result(format!("  {label:<13}{line}")));
}
