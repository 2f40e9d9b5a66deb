use rlhf_core::{KlControl, Param, Params, Plugin, Progress, Result};

struct Mine {
    kl_coef: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "A KL coefficient that falls in a straight line";
    const PARAMS: &[Param] = &[Param::new("kl_coef", "0.01", "the coefficient at the first step")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { kl_coef: params.number("kl_coef", "0 or more", |value| value >= 0.0)? })
    }
}

impl KlControl for Mine {
    fn coefficient(&mut self, progress: &Progress) -> Result<f64> {
        Ok(self.kl_coef * (1.0 - (progress.step - 1) as f64 / progress.total_steps as f64))
    }
}

rlhf_core::export_plugins!(kl_control: Mine);
