//! One trait for each kind of plugin.

use crate::{AdvantageBatch, LossBatch, Pair, Plugin, Progress, Response, Result, Side};

/// A reward function, which scores responses.
pub trait Reward: Plugin {
    /// When a run names no reward, this plugin scores the rows whose `data_source` is listed here. An entry that ends
    /// in `*` matches by prefix, as in `aime*`.
    const DATA_SOURCES: &'static [&'static str] = &[];

    /// Returns an error for a ground truth that the reward cannot use. The host calls it for each row before training.
    fn check_truth(&mut self, _ground_truth: Option<&str>) -> Result<()> {
        Ok(())
    }

    /// Returns one response's score, which the host makes the reward of the last unmasked token. Add any other numbers
    /// to log, such as accuracy, to `details`.
    fn score(&mut self, response: &Response, details: &mut Report) -> Result<f64>;
}

/// A reward shaper, which adjusts a response's per-token rewards after scoring.
pub trait Shaper: Plugin {
    /// Edits `rewards`, `[tokens]`, in place. On entry it holds the score, as changed by earlier shapers.
    fn shape(&mut self, response: &Response, rewards: &mut [f32]) -> Result<()>;
}

/// An advantage estimator, which turns a batch's rewards into advantages and returns.
pub trait Advantage: Plugin {
    /// Fills `advantages` and `returns`, which are `[tokens]` and start at zero. The host ignores masked elements.
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()>;
}

/// A per-token estimator of the KL divergence of the policy from the reference policy.
pub trait Kl: Plugin {
    /// Set this if the derivative is deliberately not that of the value, as with a stop-gradient. `rlhf plugin check`
    /// then does not compare it with finite differences.
    const SURROGATE: bool = false;

    /// Returns one token's KL estimate, and its derivative with respect to `log_prob`.
    fn divergence(&self, log_prob: f64, ref_log_prob: f64) -> (f64, f64);
}

/// A KL controller, which sets the coefficient of the KL term.
pub trait KlControl: Plugin {
    /// Returns a step's coefficient. The host calls it once in each step, before [`observe`](Self::observe).
    fn coefficient(&mut self, progress: &Progress) -> Result<f64>;

    /// Receives the KL that the step measured, and the number of sequences that it covers.
    fn observe(&mut self, _kl: f64, _samples: u64) -> Result<()> {
        Ok(())
    }
}

/// A policy loss, which is the actor's objective.
pub trait PolicyLoss: Plugin {
    /// Set this if the gradient is deliberately not that of the loss, as with a stop-gradient. `rlhf plugin check` then
    /// does not compare it with finite differences.
    const SURROGATE: bool = false;

    /// Receives a whole mini-batch before [`loss`](Self::loss) is called on its micro-batches. The host calls it only
    /// if the plugin declares [`Needs::MINI_BATCH`](crate::Needs::MINI_BATCH).
    fn prepare(&mut self, _mini_batch: &LossBatch) -> Result<()> {
        Ok(())
    }

    /// Returns this micro-batch's contribution to the mini-batch's loss, and adds its contribution to each metric to
    /// `metrics`.
    ///
    /// `gradient` is `[tokens]` and starts at zero. Write the derivative of the loss with respect to each
    /// log-probability into it, and leave it zero on masked tokens.
    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64>;
}

/// A preference loss, which is the objective of `rlhf dpo` or `rlhf reward`. The host averages it over the pairs of a
/// mini-batch.
pub trait PreferenceLoss: Plugin {
    /// Set this if the derivatives are deliberately not those of the loss, as with a stop-gradient. `rlhf plugin check`
    /// then does not compare them with finite differences.
    const SURROGATE: bool = false;

    /// Returns one pair's loss, and its derivatives with respect to the chosen score and the rejected score.
    fn loss(&self, pair: &Pair) -> (f64, [f64; 2]);

    /// Returns a response's implicit reward, which is used only for metrics. Accuracy is the fraction of pairs in which
    /// the chosen response has the higher reward.
    fn reward(&self, side: &Side) -> f64 {
        side.log_ratio()
    }
}

/// Named numbers that a plugin reports along with its result: a reward's details, or a loss's metrics.
#[derive(Clone, Debug, Default)]
pub struct Report(pub(crate) Vec<(String, f64)>);

impl Report {
    /// Adds `value` to the number called `name`, which starts at zero.
    pub fn add(&mut self, name: &str, value: f64) {
        match self.0.iter_mut().find(|(known, _)| known == name) {
            Some((_, sum)) => *sum += value,
            None => self.0.push((name.to_owned(), value)),
        }
    }

    /// Returns the names and numbers, in the order in which they were first added.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }
}
