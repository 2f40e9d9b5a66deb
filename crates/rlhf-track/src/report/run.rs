//! The part of a run's logs and settings that its report shows.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};

use crate::metrics::is_core_score;
use crate::secrets::Secrets;
use crate::{Event, Sample, StepRecord};

/// The title and metrics of each fixed chart. Each data source, reward and reward detail also gets a chart.
pub const CHARTS: [(&str, &[&str]); 17] = [
    ("Reward", &["critic/score/mean", "critic/rewards/mean"]),
    ("Loss", &["actor/loss"]),
    ("Accuracy on pairs", &["rewards/accuracies"]),
    ("Rewards of the two sides", &["rewards/chosen", "rewards/rejected"]),
    (REFERENCE_KL, &["actor/kl_loss", "actor/reward_kl_penalty", "guard/reference_kl"]),
    ("Entropy", &["actor/entropy"]),
    ("Response length", &["response_length/mean"]),
    ("Turns and calls", &["episodes/turns", "tools/call_frequency"]),
    (
        "Failed episodes and calls",
        &["episodes/failure_frequency", "tools/failure_frequency", "tools/malformed_frequency"],
    ),
    ("Cut off and repeated", &["response/truncated_ratio", "response/repetition"]),
    (POLICY_KL, &["guard/policy_kl"]),
    ("Clip fraction", &["actor/pg_clipfrac", "actor/pg_clipfrac_lower", "critic/vf_clipfrac"]),
    ("Critic's explained variance", &["critic/vf_explained_var"]),
    ("Gradient norm", &["actor/grad_norm", "critic/grad_norm"]),
    ("Effective sample size", &["rollout_corr/rollout_is_eff_sample_size"]),
    ("Learning rate", &["actor/lr", "critic/lr"]),
    ("Seconds a step", &["perf/time_per_step"]),
];
pub const REFERENCE_KL: &str = "KL to the reference";
pub const POLICY_KL: &str = "KL within a step";
/// Later events of the same kind are only counted.
const MAX_EVENTS_PER_KIND: usize = 40;

/// The events of one kind.
#[derive(Default)]
pub struct EventHistory {
    pub count: usize,
    /// The first [`MAX_EVENTS_PER_KIND`] events, each with its step.
    pub first: Vec<(usize, Event)>,
}

#[derive(Default)]
pub struct RunSummary {
    /// The run's settings by dotted key, with secrets masked.
    pub settings: Map<String, Value>,
    pub plugins: Vec<Value>,
    pub last_step: usize,
    /// The finite `[step, value]` points of each plotted metric.
    pub series: BTreeMap<String, Vec<[f32; 2]>>,
    /// The total time of each phase over all steps.
    pub seconds: BTreeMap<String, f64>,
    /// The events, by kind.
    pub events: BTreeMap<String, EventHistory>,
    /// The step and samples of the first validation, and of the latest one.
    pub answers: Vec<(usize, Vec<Sample>)>,
    /// The best and worst samples of the latest step.
    pub extremes: Vec<Sample>,
}

impl RunSummary {
    /// Reads a run's settings and plugins. They are optional, so a folder with only metrics can still be plotted.
    pub fn new(folder: &Path) -> Self {
        let read =
            |name: &str| -> Option<Value> { serde_json::from_slice(&std::fs::read(folder.join(name)).ok()?).ok() };
        let settings = read("run.json").and_then(|json| json["identity"]["settings"].as_object().cloned());
        let plugins = read("plugins.json").and_then(|json| json["plugins"].as_array().cloned());
        // Older releases stored secrets unmasked, so they are masked again here.
        let mut settings = settings.unwrap_or_default();
        let mut plugins = plugins.unwrap_or_default();
        let secrets = Secrets::from_environment();
        for (key, value) in &mut settings {
            *value = secrets.masked(key, value.take());
        }
        for (name, value) in plugins.iter_mut().filter_map(|plugin| plugin.get_mut("params")?.as_object_mut()).flatten()
        {
            *value = secrets.masked_param(name, value.as_str().unwrap_or_default()).into();
        }
        Self { settings, plugins, ..Self::default() }
    }

    pub fn add(&mut self, StepRecord { step, metrics, events, samples }: &StepRecord) {
        self.last_step = self.last_step.max(*step);
        for (name, value) in metrics.iter().filter(|(_, value)| (*value as f32).is_finite()) {
            if let Some(phase) = name.strip_prefix("timing_s/").filter(|phase| *phase != "step") {
                *self.seconds.entry(phase.into()).or_default() += value;
            } else if is_plotted(name) {
                self.series.entry(name.into()).or_default().push([*step as f32, value as f32]);
            }
        }
        for event in events {
            let history = self.events.entry(event.kind.clone()).or_default();
            history.count += 1;
            if history.count <= MAX_EVENTS_PER_KIND {
                history.first.push((*step, event.clone()));
            }
        }
        let (answers, extremes): (Vec<Sample>, _) =
            samples.iter().cloned().partition(|sample| sample.kind == "validation");
        self.extremes = extremes;
        if !answers.is_empty() {
            self.answers.truncate(1);
            self.answers.push((*step, answers));
        }
    }
}

/// Returns whether a metric is the mean of a reward, of a reward's detail, or of a shaper's contribution.
pub fn is_reward_metric(metric: &str) -> bool {
    // When a reward returns an object, its `score` field duplicates the reward's own metric.
    let is_repeat = metric.matches('/').count() == 2 && metric.ends_with("/score");
    (metric.starts_with("reward/") || metric.starts_with("shaper/")) && metric != "reward/failures" && !is_repeat
}

fn is_plotted(metric: &str) -> bool {
    is_core_score(metric) || is_reward_metric(metric) || CHARTS.iter().any(|(_, metrics)| metrics.contains(&metric))
}
