//! The guards that only warn. They read each step's metrics, and say what to change.

use rlhf_settings::Settings;
use rlhf_track::{Events, Metrics};
use serde::{Deserialize, Serialize};

/// The share of the groups in which one response did better than another.
pub const SIGNAL: &str = "training/signal_ratio";
/// Ordinary text repeats this share of its runs of three tokens, so less is no sign of anything.
const ORDINARY_REPETITION: f64 = 0.1;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Adviser {
    steps_unexplained: usize,
    best_validation: Option<f64>,
    /// The responses' length and repetition when validation last improved.
    at_best: Option<[f64; 2]>,
}

impl Adviser {
    pub fn review(&mut self, metrics: &Metrics, settings: &Settings, events: &mut Events) {
        if settings.objective != rlhf_settings::Objective::Ppo {
            return;
        }
        let limits = &settings.guard;
        if metrics.get(SIGNAL) == Some(0.0) {
            events.raise(
                "no_signal",
                "no signal: no response did better than another. Try a larger rollout.n, easier prompts or another \
                 reward",
            );
        }
        let truncated = metrics.get("response/truncated_ratio").filter(|_| !settings.rollout.ignore_eos);
        if let Some(share) = truncated.filter(|&share| share > limits.max_truncated) {
            let limit = settings.data.max_response_length;
            let is_short = metrics.get("response_length/max").is_some_and(|longest| longest < limit as f64);
            let cause = if settings.has_task() && is_short {
                "by rollout.max_turns, by the episode's tokens or by the agent's own max_tokens; raise those".into()
            } else {
                format!("at {limit} tokens; raise data.max_response_length")
            };
            let share = 100.0 * share;
            events.raise(
                "truncated",
                format!("{share:.0}% of the responses were cut off {cause}, or add --plugin truncation_penalty"),
            );
        }

        if let Some(explained) = metrics.get("critic/vf_explained_var") {
            self.steps_unexplained = if explained < 0.01 { self.steps_unexplained + 1 } else { 0 };
            if self.steps_unexplained >= limits.critic_patience {
                let message = format!(
                    "the critic has explained none of the returns' variance for {} steps; change critic.lr, give it a \
                     critic.warmup, or do without it with --plugin grpo",
                    std::mem::take(&mut self.steps_unexplained)
                );
                events.raise("critic", message);
            }
        }
        self.watch_growth(metrics, limits.max_growth, events);
    }

    fn watch_growth(&mut self, metrics: &Metrics, most: f64, events: &mut Events) {
        let now = metrics.get("response_length/mean").zip(metrics.get("response/repetition")).map(<[f64; 2]>::from);
        self.at_best = self.at_best.or(now);
        let Some(score) = metrics.core_score().filter(|score| score.is_finite()) else { return };
        if self.best_validation.is_none_or(|best| score > best) {
            (self.best_validation, self.at_best) = (Some(score), now);
        }
        let Some((now, then)) = now.zip(self.at_best) else { return };
        for (at, what, floor) in [(0, "length", 0.0), (1, "repetition", ORDINARY_REPETITION)] {
            if now[at] > most * then[at].max(floor) {
                let message = format!(
                    "the responses' {what} has climbed from {:.2} to {:.2} while validation has not improved, so the \
                     reward may be being gamed; read samples.jsonl, and add --plugin {what}_penalty",
                    then[at], now[at]
                );
                events.raise(what, message);
            }
        }
    }
}
