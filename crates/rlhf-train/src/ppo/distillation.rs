//! verl's on-policy distillation: a term of the actor's loss, from the teacher's log-probability of each sampled token.

use anyhow::Result;
use rlhf_host::Instance;
use rlhf_track::Metrics;

use super::loss_inputs::LossInputs;
use crate::loss::{Aggregator, weigh};

pub struct Distillation {
    pub estimator: Instance,
    /// With `teacher.use_policy_gradient`.
    pub policy_loss: Option<Instance>,
    pub max_clamp: f32,
}

impl Distillation {
    /// These tokens' share of the term, and its derivative by each log-probability.
    pub(super) fn loss(
        &mut self,
        inputs: &LossInputs,
        teacher: &[f32],
        aggregator: Aggregator,
        metrics: &mut Metrics,
    ) -> Result<(f64, Vec<f32>)> {
        let mut tokens = self.estimator.divergence(&inputs.log_probs, teacher)?;
        let sizes = tokens.values.iter().map(|value| value.abs());
        metrics.add("distillation/abs_loss", aggregator.token_mean(sizes, &inputs.flat.mask));
        for (value, slope) in tokens.values.iter_mut().zip(&mut tokens.derivatives) {
            if value.abs() > self.max_clamp {
                (*value, *slope) = (self.max_clamp.copysign(*value), 0.0);
            }
        }
        let (loss, gradient) = if let Some(policy_loss) = &mut self.policy_loss {
            let mut batch = inputs.as_batch();
            let advantages = Vec::from_iter(tokens.values.iter().map(|value| -value));
            batch.advantages = &advantages;
            let result = policy_loss.loss(&batch)?;
            for (name, share) in result.metrics.iter() {
                metrics.add(format!("distillation/{}", name.trim_start_matches("actor/")), share);
            }
            (result.loss, result.gradient)
        } else {
            let slopes = weigh(&inputs.weights, &tokens.derivatives).map(|slope| slope as f32);
            (weigh(&inputs.weights, &tokens.values).sum(), slopes.collect())
        };
        metrics.add("distillation/loss", loss);
        Ok((loss, gradient))
    }
}
