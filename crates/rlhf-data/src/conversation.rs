//! The transcript and statistics of a multi-turn episode with tools or an agent.

use rlhf_track::Metrics;
use rlhf_track::statistics::mean;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Conversation {
    /// The messages, from the first of the prompt to the model's last.
    pub messages: Vec<Value>,
    /// The number of the model's turns.
    pub turns: usize,
    /// The number of tool calls in those turns.
    pub calls: usize,
    /// The number of tool calls that could not be parsed.
    pub malformed_calls: usize,
    /// An error for each call that named an unknown tool or whose tool raised an exception.
    pub call_errors: Vec<String>,
    /// The score that the environment or agent returned, in any form that a reward function may return.
    pub score: Option<Value>,
    /// Whether `score` replaces the run's rewards. Otherwise it is used together with them.
    pub is_score_whole: bool,
    /// Why the episode failed, if it did.
    pub failure: Option<String>,
    /// Fields that are added to a reward function's `extra_info`.
    pub extra_info: Map<String, Value>,
}

impl Conversation {
    /// Returns each role's score, if the agent scored roles.
    pub fn role_scores(&self) -> Option<&Map<String, Value>> {
        self.score.as_ref()?.get("score")?.as_object()
    }

    /// Counts turns as verl does: the prompt, the model's turns, and the replies between them.
    pub fn num_turns(&self) -> usize {
        2 * self.turns
    }

    /// Returns means over episodes, under verl's and TRL's metric names where they have one.
    pub fn mean_metrics(all: &[&Self]) -> Metrics {
        let mut metrics = Metrics::default();
        if all.is_empty() {
            return metrics;
        }
        let counts = |count: fn(&Self) -> usize| all.iter().map(|episode| count(episode) as f64).collect::<Vec<_>>();
        let mean_calls = mean(counts(|episode| episode.calls));
        let fraction_of_calls = |count| if mean_calls > 0.0 { mean(counts(count)) / mean_calls } else { 0.0 };
        metrics.summarise("num_turns", &counts(Self::num_turns));
        metrics.set("episodes/turns", mean(counts(|episode| episode.turns)));
        metrics.set("episodes/failure_frequency", mean(counts(|episode| episode.failure.is_some().into())));
        metrics.set("tools/call_frequency", mean_calls);
        metrics.set("tools/failure_frequency", fraction_of_calls(|episode| episode.call_errors.len()));
        metrics.set("tools/malformed_frequency", fraction_of_calls(|episode| episode.malformed_calls));
        metrics
    }
}
