//! A policy loss plugin, which is the objective that the actor minimises.
//!
//! Put your own logic in `loss`. Build with `cargo build --release`, and test the library with
//! `rlhf plugin check`. `cargo doc -p rlhf-core --open` documents the interface.

use rlhf_core::{LossBatch, Param, Params, Plugin, PolicyLoss, Report, Result};

/// One instance of the plugin, which holds its parameters.
struct Mine {
    cap: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "The advantage times the probability ratio, with a cap on the ratio";
    /// Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`.
    const PARAMS: &[Param] = &[Param::new("cap", "2.0", "the upper bound on the probability ratio")];

    /// Validates the parameters and makes an instance.
    fn new(params: &Params) -> Result<Self> {
        let cap = params.number("cap", "0 or more", |value| value >= 0.0)?;
        Ok(Self { cap })
    }
}

impl PolicyLoss for Mine {
    /// Returns one micro-batch's loss, and writes its derivative with respect to each log-probability to `gradient`.
    /// rlhf sums the results over the mini-batch, so do not divide by the size of this micro-batch.
    fn loss(&mut self, batch: &LossBatch, gradient: &mut [f32], _metrics: &mut Report) -> Result<f64> {
        let mut total = 0.0;
        // The gradient must stay zero on masked tokens, such as a tool's output. This loop skips them.
        for token in batch.trained_tokens() {
            let ratio = f64::from(batch.log_probs[token] - batch.old_log_probs[token]).exp();
            // `weights` does the averaging over the mini-batch, and `importance` corrects for off-policy data.
            let weight = f64::from(batch.weights[token] * batch.importance[token] * batch.advantages[token]);
            total -= weight * ratio.min(self.cap);
            // The ratio is its own derivative with respect to the log-probability. Above the cap, the loss is constant.
            gradient[token] = if ratio < self.cap { (-weight * ratio) as f32 } else { 0.0 };
        }
        Ok(total)
    }
}

// This exports the C entry point through which rlhf loads the library.
rlhf_core::export_plugins!(policy_loss: Mine);
