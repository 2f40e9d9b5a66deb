//! An example of an advantage estimator with state: REINFORCE, with a moving average of past rewards as the baseline.

use rlhf_core::{Advantage, AdvantageBatch, Param, Params, Plugin, Result};

struct RunningBaseline {
    decay: f64,
    baseline: f64,
}

impl Plugin for RunningBaseline {
    const NAME: &str = "running_baseline";
    const ABOUT: &str = "Each reward minus a moving average of earlier steps' rewards";
    const PARAMS: &[Param] = &[Param::new("decay", "0.5", "the decay of the moving average in each step")];

    fn new(params: &Params) -> Result<Self> {
        let decay = params.number("decay", "from 0 to 1", |value| (0.0..=1.0).contains(&value))?;
        Ok(Self { decay, baseline: 0.0 })
    }

    /// The baseline lasts from one step to the next, so it goes into each checkpoint.
    fn save(&self) -> Vec<u8> {
        self.baseline.to_le_bytes().into()
    }

    fn load(&mut self, state: &[u8]) -> Result<()> {
        self.baseline = f64::from_le_bytes(state.try_into()?);
        Ok(())
    }
}

impl Advantage for RunningBaseline {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let scores = batch.scores();
        for (tokens, &score) in batch.sequences().zip(&scores) {
            advantages[tokens.clone()].fill((score - self.baseline) as f32);
            returns[tokens].fill(score as f32);
        }
        let mean_score = scores.iter().sum::<f64>() / scores.len() as f64;
        self.baseline += (1.0 - self.decay) * (mean_score - self.baseline);
        Ok(())
    }
}

rlhf_core::export_plugins!(advantage: RunningBaseline);
