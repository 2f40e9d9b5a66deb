//! A KL estimator plugin, which measures for each token how far the policy is from the reference policy.
//!
//! Put your own logic in `divergence`. Build with `cargo build --release`, and test the library with
//! `rlhf plugin check`. `cargo doc -p rlhf-core --open` documents the interface.

use rlhf_core::{Kl, Param, Params, Plugin, Result};

/// One instance of the plugin, which holds its parameters.
struct Mine {
    scale: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "Half the squared log-ratio to the reference";
    /// Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`.
    const PARAMS: &[Param] = &[Param::new("scale", "1.0", "multiplies the estimate")];

    /// Validates the parameters and makes an instance.
    fn new(params: &Params) -> Result<Self> {
        let scale = params.number("scale", "0 or more", |value| value >= 0.0)?;
        Ok(Self { scale })
    }
}

impl Kl for Mine {
    /// Returns one token's KL estimate, and its derivative with respect to `log_prob`. rlhf backpropagates that
    /// derivative through the model.
    fn divergence(&self, log_prob: f64, ref_log_prob: f64) -> (f64, f64) {
        let d = log_prob - ref_log_prob;
        let estimate = self.scale * 0.5 * d * d;
        let derivative = self.scale * d;
        (estimate, derivative)
    }
}

// This exports the C entry point through which rlhf loads the library.
rlhf_core::export_plugins!(kl: Mine);
