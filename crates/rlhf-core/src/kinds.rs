//! One trait for each kind of plugin.

use crate::{AdvantageBatch, LossBatch, Pair, Plugin, Progress, Response, Result, Side};

/// Scores responses.
pub trait Reward: Plugin {
    /// The `data_source` of the rows that it scores when a run names no reward. `aime*` is all that start so.
    const DATA_SOURCES: &'static [&'static str] = &[];

    /// Called before training with each row's ground truth, to refuse one that it cannot use.
    fn check_truth(&mut self, _ground_truth: Option<&str>) -> Result<()> {
        Ok(())
    }

    /// Scores one response, with any named details. The host puts the score on the last unmasked token.
    fn score(&mut self, response: &Response, details: &mut Report) -> Result<f64>;
}

/// Changes rewards after scoring.
pub trait Shaper: Plugin {
    /// Changes `rewards`, one for each token, which hold the score and the work of earlier shapers.
    fn shape(&mut self, response: &Response, rewards: &mut [f32]) -> Result<()>;
}

/// Turns rewards into advantages.
pub trait Advantage: Plugin {
    /// Fills `advantages` and `returns`, which are `[tokens]` and start at zero. Masked entries are not read.
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()>;
}

/// Estimates the divergence of the policy from the reference.
pub trait Kl: Plugin {
    /// Whether the derivative is, by design, not that of the value.
    const SURROGATE: bool = false;

    /// The estimate for one token, and its derivative by `log_prob`.
    fn divergence(&self, log_prob: f64, ref_log_prob: f64) -> (f64, f64);
}

/// Sets the weight of the KL term.
pub trait KlControl: Plugin {
    /// The coefficient for a step. Called once a step, before [`observe`](Self::observe).
    fn coefficient(&mut self, progress: &Progress) -> Result<f64>;

    /// Learns the KL that a step measured over its `samples` sequences.
    fn observe(&mut self, _kl: f64, _samples: u64) -> Result<()> {
        Ok(())
    }
}

/// The actor's objective.
pub trait PolicyLoss: Plugin {
    /// Whether the gradient is, by design, not that of the loss.
    const SURROGATE: bool = false;

    /// Sees the whole mini-batch before the calls of [`loss`](Self::loss) on its parts. Called only with
    /// [`Needs::MINI_BATCH`](crate::Needs::MINI_BATCH).
    fn prepare(&mut self, _mini_batch: &LossBatch) -> Result<()> {
        Ok(())
    }

    /// These sequences' share of the mini-batch's loss and metrics. `gradient`, `[tokens]`, starts at zero and takes
    /// the derivative by each log-probability; it must stay zero where masked.
    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64>;
}

/// The objective of `rlhf dpo` or of `rlhf reward`. The host takes the mean over a mini-batch's pairs.
pub trait PreferenceLoss: Plugin {
    /// Whether the derivatives are, by design, not those of the loss.
    const SURROGATE: bool = false;

    /// One pair's loss, and its derivatives by the chosen score and by the rejected one.
    fn loss(&self, pair: &Pair) -> (f64, [f64; 2]);

    /// How good it takes a response to be. Accuracy is the share of pairs in which the chosen one's is higher.
    fn reward(&self, side: &Side) -> f64 {
        side.log_ratio()
    }
}

/// Named numbers that a plugin reports beside its result.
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

    /// The numbers, in the order that they were first added.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }
}
