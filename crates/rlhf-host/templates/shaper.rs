//! A reward shaper plugin, which adjusts a response's per-token rewards after scoring.
//!
//! Put your own logic in `shape`. Build with `cargo build --release`, and test the library with
//! `rlhf plugin check`. `cargo doc -p rlhf-core --open` documents the interface.

use rlhf_core::{Param, Params, Plugin, Response, Result, Shaper};

/// One instance of the plugin, which holds its parameters.
struct Mine {
    bonus: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "A bonus for ending before the length limit";
    /// Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`.
    const PARAMS: &[Param] = &[Param::new("bonus", "0.1", "added to the reward")];

    /// Validates the parameters and makes an instance.
    fn new(params: &Params) -> Result<Self> {
        let bonus = params.number("bonus", "0 or more", |value| value >= 0.0)?;
        Ok(Self { bonus })
    }
}

impl Shaper for Mine {
    /// Edits `rewards`, which has one element for each token of the response. On entry it holds the score, as changed
    /// by earlier shapers.
    fn shape(&mut self, response: &Response, rewards: &mut [f32]) -> Result<()> {
        if !response.truncated {
            // A reward for the whole response belongs on its last unmasked token.
            rewards[response.last_token()] += self.bonus as f32;
        }
        Ok(())
    }
}

// This exports the C entry point through which rlhf loads the library.
rlhf_core::export_plugins!(shaper: Mine);
