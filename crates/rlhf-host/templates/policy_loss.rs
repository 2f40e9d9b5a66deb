use rlhf_core::{LossBatch, Param, Params, Plugin, PolicyLoss, Report, Result};

struct Mine {
    cap: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "The advantage times the ratio, which is capped";
    const PARAMS: &[Param] = &[Param::new("cap", "2.0", "the largest ratio that counts")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { cap: params.number("cap", "0 or more", |value| value >= 0.0)? })
    }
}

impl PolicyLoss for Mine {
    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], _metrics: &mut Report) -> Result<f64> {
        let mut total = 0.0;
        for token in batch.trained_tokens() {
            let ratio = f64::from(batch.log_probs[token] - batch.old_log_probs[token]).exp();
            let weight = f64::from(batch.weights[token] * batch.importance[token] * batch.advantages[token]);
            total -= weight * ratio.min(self.cap);
            gradient[token] = if ratio < self.cap { (-weight * ratio) as f32 } else { 0.0 };
        }
        Ok(total)
    }
}

rlhf_core::export_plugins!(policy_loss: Mine);
