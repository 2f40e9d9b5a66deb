//! The interface between the training loop and an objective such as PPO or supervised fine-tuning.

use anyhow::Result;
use rlhf_data::{Batch, Episode};
use rlhf_host::Instance;
use rlhf_model::Model;
use rlhf_track::StepContext;

use crate::learner::{KlCoefficients, Learner, UpdateLimits, UpdateReport};

pub trait Objective {
    /// The model that sources sample from, and that validation scores.
    fn policy(&self) -> &Model;

    /// The models that are trained, with the policy first.
    fn learners(&self) -> Vec<&Learner>;

    fn learners_mut(&mut self) -> Vec<&mut Learner>;

    /// The objective's plugins, each with the name of its slot.
    fn plugins(&mut self) -> Vec<(&'static str, &mut Instance)> {
        Vec::new()
    }

    /// The FLOPs that the objective's models have computed on this rank so far.
    fn flops(&self) -> u64;

    /// Updates the learners from a batch. Returns `None` if the batch left nothing to learn from.
    fn step(&mut self, batch: &Batch, limits: UpdateLimits, step: &mut StepContext) -> Result<Option<StepHealth>>;

    /// Evaluates the policy on held-out episodes. Returns `None` if validation should score the policy's samples with
    /// the rewards instead.
    fn evaluate(&mut self, _chunks: ValidationChunks) -> Result<Option<Evaluation>> {
        Ok(None)
    }
}

/// Returns the next chunk of held-out episodes, which it may sample from the policy, or `None` after the last.
pub type ValidationChunks<'a> = &'a mut dyn FnMut(&Model) -> Result<Option<Vec<Episode>>>;

pub struct Evaluation {
    /// The name and value of the main metric. Higher is better.
    pub core: (&'static str, f64),
    pub others: Vec<(&'static str, f64)>,
}

/// The results of a step, from which the guards decide whether training is still stable.
pub struct StepHealth {
    /// A report for each learner, in the order in which they were updated.
    pub updates: Vec<UpdateReport>,
    pub kl_coefficients: KlCoefficients,
    /// The health check of the updated policy, if [`UpdateLimits::checks_health`] asked for one.
    pub probe: Option<PolicyProbe>,
}

impl StepHealth {
    /// Returns the step's health for an objective that has one learner and no KL term.
    pub fn without_kl(updates: UpdateReport) -> Self {
        Self { updates: vec![updates], kl_coefficients: KlCoefficients { in_loss: 0.0, in_reward: 0.0 }, probe: None }
    }
}

/// Measurements of the policy after its update. They are means over the unmasked tokens of some episodes.
pub struct PolicyProbe {
    pub reference_kl: f64,
    pub entropy: f64,
    pub entropy_before: f64,
}

/// The k3 estimate of the KL for each token, clamped so that one token cannot dominate a mean. The guards use this
/// rather than a KL plugin, so that their thresholds mean the same in every run.
pub fn k3_divergence(log_probs: &[f32], other: &[f32]) -> Vec<f32> {
    let k3 = |gap: f32| (gap.exp() - gap - 1.0).clamp(0.0, 10.0);
    log_probs.iter().zip(other).map(|(ours, theirs)| k3((theirs - ours).clamp(-20.0, 20.0))).collect()
}
