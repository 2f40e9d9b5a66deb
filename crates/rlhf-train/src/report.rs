//! What a run prints: a line for each step, and answers from validation.

use rlhf_track::Metrics;
use rlhf_track::console::{self, duration, one_line};

use crate::validation::Validation;

const WIDTH: usize = 100;

pub fn step(step: usize, total_steps: usize, metrics: &Metrics, seconds_left: Option<f64>) {
    let shown = [
        ("reward", "critic/score/mean", 3),
        ("kl", "actor/kl_loss", 4),
        ("reward kl", "actor/reward_kl_penalty", 4),
        ("entropy", "actor/entropy", 3),
        ("value loss", "critic/vf_loss", 3),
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
    metrics
        .iter()
        .filter_map(|(name, score)| Some((one_line(name.strip_prefix("val-core/")?.rsplit_once('/')?.0, WIDTH), score)))
}

/// The same prompts with their answers at each of the labelled times.
pub fn answers(times: &[(&str, &Validation)]) {
    let Some((_, first)) = times.first() else { return };
    for (index, answer) in first.answers.iter().enumerate() {
        console::result(one_line(&answer.prompt, WIDTH));
        for (label, validation) in times {
            let answer = &validation.answers[index];
            console::result(format!("  {label:<6} {:>5.2}  {}", answer.score, one_line(&answer.response, WIDTH)));
        }
    }
}

pub fn before_and_after(before: Option<&Validation>, after: Option<&Validation>) {
    let times: Vec<_> =
        [("before", before), ("after", after)].into_iter().filter_map(|(label, at)| Some((label, at?))).collect();
    answers(&times);
    if let (Some(before), Some(after)) = (before, after) {
        for ((name, before), (_, after)) in core_scores(&before.metrics).zip(core_scores(&after.metrics)) {
            console::result(format!("validation {name}: {before:.3} before, {after:.3} after"));
        }
    }
}
