//! How an episode with tools or an agent went.

use rlhf_track::Metrics;
use rlhf_track::statistics::mean;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Conversation {
    /// From the prompt's first to the model's last.
    pub messages: Vec<Value>,
    /// The model's turns, the calls in them, and those of the calls that could not be read.
    pub turns: usize,
    pub calls: usize,
    pub malformed_calls: usize,
    /// What was wrong with each call that named no tool, or whose tool raised an error.
    pub call_errors: Vec<String>,
    /// From the environment or the agent, as a reward function gives one.
    pub score: Option<Value>,
    /// Whether that stands in place of the run's rewards, and not beside them.
    pub is_score_whole: bool,
    /// Why it has no result.
    pub failure: Option<String>,
    /// For a reward function's `extra_info`.
    pub extra_info: Map<String, Value>,
}

impl Conversation {
    /// As verl counts them: the prompt, the model's turns, and the replies between those.
    pub fn num_turns(&self) -> usize {
        2 * self.turns
    }

    /// Means over episodes, under verl's and TRL's names where they have one.
    pub fn describe(all: &[&Self]) -> Metrics {
        let mut metrics = Metrics::default();
        if all.is_empty() {
            return metrics;
        }
        let each = |count: fn(&Self) -> usize| all.iter().map(|each| count(each) as f64).collect::<Vec<_>>();
        let calls = mean(each(|each| each.calls));
        let share = |count| if calls > 0.0 { mean(each(count)) / calls } else { 0.0 };
        metrics.summarise("num_turns", &each(Self::num_turns));
        metrics.set("episodes/turns", mean(each(|each| each.turns)));
        metrics.set("episodes/failure_frequency", mean(each(|each| each.failure.is_some().into())));
        metrics.set("tools/call_frequency", calls);
        metrics.set("tools/failure_frequency", share(|each| each.call_errors.len()));
        metrics.set("tools/malformed_frequency", share(|each| each.malformed_calls));
        metrics
    }
}
