//! An advantage estimator plugin, which turns a batch's rewards into advantages.
//!
//! Put your own logic in `estimate`. Build with `cargo build --release`, and test the library with
//! `rlhf plugin check`. `cargo doc -p rlhf-core --open` documents the interface.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Param, Params, Plugin, Result};

/// One instance of the plugin, which holds its parameters.
struct Mine {
    scale: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "Each response's reward minus its group's mean";
    /// In offline training, this keeps the responses to one prompt in the same batch.
    const NEEDS: Needs = Needs::GROUPS;
    /// Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`.
    const PARAMS: &[Param] = &[Param::new("scale", "1.0", "multiplies the advantage")];

    /// Validates the parameters and makes an instance.
    fn new(params: &Params) -> Result<Self> {
        let scale = params.number("scale", "0 or more", |value| value >= 0.0)?;
        Ok(Self { scale })
    }
}

impl Advantage for Mine {
    /// Gives every token its response's score minus the mean score of its group, which is the responses to the same
    /// prompt. The batch has no padding: `advantages` and `returns` hold all the responses' tokens, concatenated.
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        // `scores[i]` is the total reward of sequence `i`, and `tokens[i]` is its range in the per-token arrays.
        let scores = batch.scores();
        let tokens = batch.sequences().collect::<Vec<_>>();
        for group in batch.groups() {
            let mean = group.iter().map(|&member| scores[member]).sum::<f64>() / group.len() as f64;
            for member in group {
                let advantage = self.scale * (scores[member] - mean);
                advantages[tokens[member].clone()].fill(advantage as f32);
            }
        }
        // Returns are the critic's targets. With no critic, they are set to the advantages.
        returns.copy_from_slice(advantages);
        Ok(())
    }
}

// This exports the C entry point through which rlhf loads the library.
rlhf_core::export_plugins!(advantage: Mine);
