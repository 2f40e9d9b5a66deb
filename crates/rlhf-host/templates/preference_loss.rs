use rlhf_core::{Needs, Pair, Param, Params, Plugin, PreferenceLoss, Result};

struct Mine {
    scale: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "The squared distance from 1 of the scaled gap between the log-ratios";
    const PARAMS: &[Param] = &[Param::new("scale", "0.1", "multiplies the gap")];
    const NEEDS: Needs = Needs::REFERENCE;

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { scale: params.number("scale", "0 or more", |value| value >= 0.0)? })
    }
}

impl PreferenceLoss for Mine {
    /// One pair's loss, and its derivatives by the chosen score and by the rejected one.
    fn loss(&self, pair: &Pair) -> (f64, [f64; 2]) {
        let error = self.scale * (pair.chosen.log_ratio() - pair.rejected.log_ratio()) - 1.0;
        let slope = 2.0 * self.scale * error;
        (error * error, [slope, -slope])
    }
}

rlhf_core::export_plugins!(preference_loss: Mine);
