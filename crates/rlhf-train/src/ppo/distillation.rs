//! verl's on-policy distillation: a term of the actor's loss that uses the teacher's log-probability of each sampled
//! token.

use anyhow::Result;
use rlhf_host::Instance;
use rlhf_track::Metrics;

use super::loss_inputs::LossInputs;
use crate::loss::{Aggregator, weighted};

pub struct Distillation {
    pub estimator: Instance,
    /// With `teacher.use_policy_gradient`, the loss that treats each token's negated KL as its advantage.
    pub policy_loss: Option<Instance>,
    /// The limit on the magnitude of each token's KL estimate.
    pub max_clamp: f32,
}

impl Distillation {
    /// Returns these tokens' share of the term, and its derivative with respect to each log-probability.
    pub(super) fn loss(
        &mut self,
        inputs: &LossInputs,
        teacher: &[f32],
        aggregator: Aggregator,
        metrics: &mut Metrics,
    ) -> Result<(f64, Vec<f32>)> {
        let mut tokens = self.estimator.divergence(&inputs.log_probs, teacher)?;
        let magnitudes = tokens.values.iter().map(|value| value.abs());
        metrics.add("distillation/abs_loss", aggregator.token_mean(magnitudes, &inputs.flat.mask));
        for (value, derivative) in tokens.values.iter_mut().zip(&mut tokens.derivatives) {
            if value.abs() > self.max_clamp {
                *value = self.max_clamp.copysign(*value);
                *derivative = 0.0;
            }
        }
        let (loss, gradient) = if let Some(policy_loss) = &mut self.policy_loss {
            let mut batch = inputs.as_batch();
            let advantages = Vec::from_iter(tokens.values.iter().map(|value| -value));
            batch.advantages = &advantages;
            let result = policy_loss.loss(&batch)?;
            for (name, value) in result.metrics.iter() {
                metrics.add(format!("distillation/{}", name.trim_start_matches("actor/")), value);
            }
            (result.loss, result.gradient)
        } else {
            let derivatives = weighted(&inputs.weights, &tokens.derivatives).map(|derivative| derivative as f32);
            (weighted(&inputs.weights, &tokens.values).sum(), derivatives.collect())
        };
        metrics.add("distillation/loss", loss);
        Ok((loss, gradient))
    }
}
