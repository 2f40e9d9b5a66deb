//! Warnings about a run's progress. They are based on each step's metrics, and say which setting to change.

use rlhf_settings::Settings;
use rlhf_track::{Events, Metrics};
use serde::{Deserialize, Serialize};

/// The metric for the fraction of groups in which some response scored higher than another.
pub const SIGNAL_RATIO: &str = "training/signal_ratio";
/// Ordinary text repeats about this fraction of its token trigrams, so a lower repetition rate is not suspicious.
const ORDINARY_REPETITION: f64 = 0.1;

/// The state behind the warnings. Checkpoints store it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Adviser {
    /// The number of consecutive steps in which the critic explained none of the returns' variance.
    steps_unexplained: usize,
    best_validation: Option<f64>,
    /// The responses' mean length and repetition rate when validation last improved.
    at_best: Option<[f64; 2]>,
}

impl Adviser {
    pub fn review(&mut self, metrics: &Metrics, settings: &Settings, events: &mut Events) {
        if settings.objective != rlhf_settings::Objective::Ppo {
            return;
        }
        if metrics.get(SIGNAL_RATIO) == Some(0.0) {
            events.raise(
                "no_signal",
                "no signal: no response did better than another. Try a larger rollout.n, easier prompts or another \
                 reward",
            );
        }
        check_truncation(metrics, settings, events);
        self.check_critic(metrics, settings.guard.critic_patience, events);
        self.check_for_reward_hacking(metrics, settings.guard.max_growth, events);
    }
    fn check_critic(&mut self, metrics: &Metrics, patience: usize, events: &mut Events) {
        let Some(explained) = metrics.get("critic/vf_explained_var") else { return };
        self.steps_unexplained = if explained < 0.01 { self.steps_unexplained + 1 } else { 0 };
        if self.steps_unexplained >= patience {
            let steps = std::mem::take(&mut self.steps_unexplained);
            let message = format!(
                "the critic has explained none of the returns' variance for {steps} steps; change critic.lr, give it a \
                 critic.warmup, or do without it with --plugin grpo"
            );
            events.raise("critic", message);
        }
    }

    /// Warns if the responses grow much longer or more repetitive while validation does not improve.
    fn check_for_reward_hacking(&mut self, metrics: &Metrics, max_growth: f64, events: &mut Events) {
        let now = metrics.get("response_length/mean").zip(metrics.get("response/repetition")).map(<[f64; 2]>::from);
        self.at_best = self.at_best.or(now);
        let Some(score) = metrics.core_score().filter(|score| score.is_finite()) else { return };
        if self.best_validation.is_none_or(|best| score > best) {
            self.best_validation = Some(score);
            self.at_best = now;
        }
        let Some((now, then)) = now.zip(self.at_best) else { return };
        for (index, what, floor) in [(0, "length", 0.0), (1, "repetition", ORDINARY_REPETITION)] {
            if now[index] > max_growth * then[index].max(floor) {
                let message = format!(
                    "the responses' {what} has climbed from {:.2} to {:.2} while validation has not improved, so the \
                     reward may be being gamed; read samples.jsonl, and add --plugin {what}_penalty",
                    then[index], now[index]
                );
                events.raise(what, message);
            }
        }
    }
}

fn check_truncation(metrics: &Metrics, settings: &Settings, events: &mut Events) {
    let Some(ratio) = metrics.get("response/truncated_ratio") else { return };
    if ratio > settings.guard.max_truncated && !settings.rollout.ignore_eos {
        let limit = settings.data.max_response_length;
        let is_below_limit = metrics.get("response_length/max").is_some_and(|longest| longest < limit as f64);
        let cause = if settings.has_task() && is_below_limit {
            "by rollout.max_turns, by the episode's tokens or by the agent's own max_tokens; raise those".into()
        } else {
            format!("at {limit} tokens; raise data.max_response_length")
        };
        let percent = 100.0 * ratio;
        let message =
            format!("{percent:.0}% of the responses were cut off {cause}, or add --plugin truncation_penalty");
        events.raise("truncated", message);
    }
}
