//! A reward plugin, which scores each response.
//!
//! Put your own logic in `score`. Build with `cargo build --release`, and test the library with
//! `rlhf plugin check`. `cargo doc -p rlhf-core --open` documents the interface.

use rlhf_core::{Needs, Param, Params, Plugin, Report, Response, Result, Reward};

/// One instance of the plugin, which holds its parameters.
struct Mine {
    score: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "A fixed score if the response contains the ground truth";
    /// This makes rlhf check before training that every row of the dataset has a ground truth.
    const NEEDS: Needs = Needs::GROUND_TRUTH;
    /// Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`.
    const PARAMS: &[Param] = &[Param::new("score", "1.0", "the score of a correct answer")];

    /// Validates the parameters and makes an instance.
    fn new(params: &Params) -> Result<Self> {
        let score = params.number("score", "0 or more", |value| value >= 0.0)?;
        Ok(Self { score })
    }
}

impl Reward for Mine {
    /// Returns one response's score. To log another number with it, such as accuracy, add that to `_details`.
    fn score(&mut self, response: &Response, _details: &mut Report) -> Result<f64> {
        let is_correct = response.ground_truth.is_some_and(|truth| response.text.contains(truth));
        Ok(if is_correct { self.score } else { 0.0 })
    }
}

// This exports the C entry point through which rlhf loads the library.
rlhf_core::export_plugins!(reward: Mine);
