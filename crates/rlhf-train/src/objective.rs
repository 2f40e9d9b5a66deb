//! What a run learns from its batches.

use anyhow::Result;
use rlhf_data::{Batch, Episode};
use rlhf_host::Instance;
use rlhf_model::Model;
use rlhf_track::Step;

use crate::learner::{KlCoefficients, Learner, UpdateLimits, Updates};

pub trait Objective {
    /// The model that sources sample from, and that validation scores.
    fn policy(&self) -> &Model;

    /// The policy's first.
    fn learners(&self) -> Vec<&Learner>;

    fn learners_mut(&mut self) -> Vec<&mut Learner>;

    /// With the names of their slots.
    fn plugins(&mut self) -> Vec<(&'static str, &mut Instance)> {
        Vec::new()
    }

    /// What its models have computed on this rank so far.
    fn flops(&self) -> u64;

    /// Updates the learners from a batch. `None` if the batch left nothing to learn from.
    fn step(&mut self, batch: &Batch, limits: UpdateLimits, step: &mut Step) -> Result<Option<Health>>;

    /// Measures the policy on held-out episodes. `None` if it is to be judged by the rewards of its samples instead.
    fn evaluate(&mut self, _chunks: Chunks) -> Result<Option<Evaluation>> {
        Ok(None)
    }
}

/// Gives the next held-out episodes, which it may sample from the policy, until there are none.
pub type Chunks<'a> = &'a mut dyn FnMut(&Model) -> Result<Option<Vec<Episode>>>;

pub struct Evaluation {
    /// The main measure, by name. Higher is better.
    pub core: (&'static str, f64),
    pub others: Vec<(&'static str, f64)>,
}

/// What the guards judge a step by.
pub struct Health {
    /// In the order that they were made.
    pub updates: Vec<Updates>,
    pub kl_coefficients: KlCoefficients,
    /// If [`UpdateLimits`] asked for one.
    pub probe: Option<Probe>,
}

impl Health {
    /// Of an objective with one learner and no KL term.
    pub fn of(updates: Updates) -> Self {
        Self { updates: vec![updates], kl_coefficients: KlCoefficients { in_loss: 0.0, in_reward: 0.0 }, probe: None }
    }
}

/// The policy as its update left it. Means over the trained tokens of some episodes.
pub struct Probe {
    pub reference_kl: f64,
    pub entropy: f64,
    pub entropy_before: f64,
}

/// The k3 estimate of the KL for each token. It is bounded, so that one token cannot decide a mean. The guards have
/// their own, so that their thresholds mean the same whichever KL plugin a run uses.
pub fn divergence(log_probs: &[f32], other: &[f32]) -> Vec<f32> {
    let k3 = |gap: f32| (gap.exp() - gap - 1.0).clamp(0.0, 10.0);
    log_probs.iter().zip(other).map(|(ours, theirs)| k3((theirs - ours).clamp(-20.0, 20.0))).collect()
}
