//! A preference loss plugin for `rlhf dpo`, which learns from pairs of a chosen and a rejected response.
//!
//! Put your own logic in `loss`. Build with `cargo build --release`, and test the library with
//! `rlhf plugin check`. `cargo doc -p rlhf-core --open` documents the interface.

use rlhf_core::{Needs, Pair, Param, Params, Plugin, PreferenceLoss, Result};

/// One instance of the plugin, which holds its parameters.
struct Mine {
    scale: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "The squared distance from 1 of the scaled gap between the log-ratios";
    /// Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`.
    const PARAMS: &[Param] = &[Param::new("scale", "0.1", "multiplies the gap between the log-ratios")];
    /// This makes rlhf run the reference policy, which `log_ratio` compares the policy with.
    const NEEDS: Needs = Needs::REFERENCE;

    /// Validates the parameters and makes an instance.
    fn new(params: &Params) -> Result<Self> {
        let scale = params.number("scale", "0 or more", |value| value >= 0.0)?;
        Ok(Self { scale })
    }
}

impl PreferenceLoss for Mine {
    /// Returns one pair's loss, and its derivatives with respect to the chosen score and the rejected score. A score is
    /// the policy's log-probability of the whole response. rlhf averages the losses over the mini-batch.
    fn loss(&self, pair: &Pair) -> (f64, [f64; 2]) {
        let error = self.scale * (pair.chosen.log_ratio() - pair.rejected.log_ratio()) - 1.0;
        let derivative = 2.0 * self.scale * error;
        (error * error, [derivative, -derivative])
    }
}

// This exports the C entry point through which rlhf loads the library.
rlhf_core::export_plugins!(preference_loss: Mine);
