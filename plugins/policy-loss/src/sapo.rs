//! Soft adaptive policy optimisation (Gao et al. 2025, arXiv:2511.20347); verl's `sapo`.
//!
//! A token's loss is `-A (4 / τ) sigmoid(τ (r - 1))`. As in verl, it is always aggregated as `seq-mean-token-mean`.

use rlhf_core::{LossBatch, Needs, Param, Params, Plugin, PolicyLoss, Report, Result};

use crate::token::{CLIP_METRICS, TokenLoss, aggregate, sequence_mean_weights};

pub struct Sapo {
    tau_pos: f64,
    tau_neg: f64,
}

impl Plugin for Sapo {
    const NAME: &str = "sapo";
    const ABOUT: &str = "A smooth sigmoid gate on the ratio, instead of PPO's clipping";
    const NEEDS: Needs = Needs::ONLY_ADVANTAGED;
    const PARAMS: &[Param] = &[
        Param::new("tau_pos", "1.0", "the gate's sharpness when the advantage is positive"),
        Param::new("tau_neg", "1.05", "the gate's sharpness when the advantage is zero or negative"),
    ];

    fn new(params: &Params) -> Result<Self> {
        let tau = |name| params.number(name, "above 0", |value| value > 0.0);
        Ok(Self { tau_pos: tau("tau_pos")?, tau_neg: tau("tau_neg")? })
    }
}

impl PolicyLoss for Sapo {
    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], metrics: &mut Report) -> Result<f64> {
        let weights = sequence_mean_weights(batch);
        let mut batch = batch.clone();
        batch.weights = &weights;
        Ok(aggregate(&batch, gradient, metrics, CLIP_METRICS, |token| {
            let tau = if token.advantage > 0.0 { self.tau_pos } else { self.tau_neg };
            let gate = 1.0 / (1.0 + (-tau * (token.ratio() - 1.0)).exp());
            let derivative = -token.advantage * 4.0 * gate * (1.0 - gate) * token.ratio_derivative();
            TokenLoss {
                loss: -token.advantage * 4.0 / tau * gate,
                derivative,
                metrics: [-token.clamped_log_ratio(), 0.0, 0.0],
            }
        }))
    }
}
