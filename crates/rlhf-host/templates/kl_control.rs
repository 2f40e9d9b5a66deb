//! A KL controller plugin, which sets the coefficient of the KL term in each step.
//!
//! Put your own logic in `coefficient`. Build with `cargo build --release`, and test the library with
//! `rlhf plugin check`. `cargo doc -p rlhf-core --open` documents the interface.

use rlhf_core::{KlControl, Param, Params, Plugin, Progress, Result};

/// One instance of the plugin, which holds its parameters.
struct Mine {
    kl_coef: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "A KL coefficient that decays linearly";
    /// Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`.
    const PARAMS: &[Param] = &[Param::new("kl_coef", "0.01", "the coefficient at the first step")];

    /// Validates the parameters and makes an instance.
    fn new(params: &Params) -> Result<Self> {
        let kl_coef = params.number("kl_coef", "0 or more", |value| value >= 0.0)?;
        Ok(Self { kl_coef })
    }
}

impl KlControl for Mine {
    /// Returns the step's coefficient. Steps count from 1. To react to the measured KL, also implement `observe`, and
    /// checkpoint what it learns with `Plugin::save` and `Plugin::load`.
    fn coefficient(&mut self, progress: &Progress) -> Result<f64> {
        let fraction_done = (progress.step - 1) as f64 / progress.total_steps as f64;
        Ok(self.kl_coef * (1.0 - fraction_done))
    }
}

// This exports the C entry point through which rlhf loads the library.
rlhf_core::export_plugins!(kl_control: Mine);
