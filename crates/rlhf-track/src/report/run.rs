//! What a report keeps of one run.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};

use crate::secrets::Secrets;
use crate::{Event, Record, Sample};

/// Each chart's title and metrics. Each data source's validation has a chart too, as has each reward and detail.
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
/// Of each kind of event. Later ones are only counted.
const MOST_EVENTS: usize = 40;

/// How many there were, and the first ones with their steps.
pub type Events = (usize, Vec<(usize, Event)>);

#[derive(Default)]
pub struct Run {
    /// By dotted key.
    pub settings: Map<String, Value>,
    pub plugins: Vec<Value>,
    pub last_step: usize,
    /// Each drawn metric's finite values, with their steps.
    pub series: BTreeMap<String, Vec<[f32; 2]>>,
    /// For each phase, over all steps.
    pub seconds: BTreeMap<String, f64>,
    /// By kind.
    pub events: BTreeMap<String, Events>,
    /// The first validation's step and answers, and the latest's.
    pub answers: Vec<(usize, Vec<Sample>)>,
    /// The latest step's best and worst.
    pub extremes: Vec<Sample>,
}

impl Run {
    /// A folder with metrics alone still has its curves drawn.
    pub fn new(folder: &Path) -> Self {
        let read =
            |name: &str| -> Option<Value> { serde_json::from_slice(&std::fs::read(folder.join(name)).ok()?).ok() };
        let settings = read("run.json").and_then(|json| json["identity"]["settings"].as_object().cloned());
        let plugins = read("plugins.json").and_then(|json| json["plugins"].as_array().cloned());
        // An earlier release stored secrets as they were.
        let mut settings = settings.unwrap_or_default();
        let mut plugins = plugins.unwrap_or_default();
        let secrets = Secrets::of_environment();
        settings.iter_mut().for_each(|(key, value)| *value = secrets.masked(key, value.take()));
        for (name, value) in plugins.iter_mut().filter_map(|plugin| plugin.get_mut("params")?.as_object_mut()).flatten()
        {
            *value = secrets.masked_param(name, value.as_str().unwrap_or_default()).into();
        }
        Self { settings, plugins, ..Self::default() }
    }

    pub fn add(&mut self, Record { step, metrics, events, samples }: &Record) {
        self.last_step = self.last_step.max(*step);
        let core: Vec<&str> = metrics.core_scores().map(|(name, _)| name).collect();
        for (name, value) in metrics.iter().filter(|(_, value)| (*value as f32).is_finite()) {
            if let Some(phase) = name.strip_prefix("timing_s/").filter(|phase| *phase != "step") {
                *self.seconds.entry(phase.into()).or_default() += value;
            } else if is_drawn(name) || core.contains(&name) {
                self.series.entry(name.into()).or_default().push([*step as f32, value as f32]);
            }
        }
        for event in events {
            let (count, first) = self.events.entry(event.kind.clone()).or_default();
            *count += 1;
            first.extend((*count <= MOST_EVENTS).then(|| (*step, event.clone())));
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

/// A reward's mean, that of one of its details, or a shaper's contribution.
pub fn is_of_a_reward(metric: &str) -> bool {
    // An object's `score` is the reward itself.
    let is_repeat = metric.matches('/').count() == 2 && metric.ends_with("/score");
    (metric.starts_with("reward/") || metric.starts_with("shaper/")) && metric != "reward/failures" && !is_repeat
}

fn is_drawn(metric: &str) -> bool {
    is_of_a_reward(metric) || CHARTS.iter().any(|(_, metrics)| metrics.contains(&metric))
}
