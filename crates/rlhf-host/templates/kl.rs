use rlhf_core::{Kl, Param, Params, Plugin, Result};

struct Mine {
    scale: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "Half the squared log-ratio to the reference";
    const PARAMS: &[Param] = &[Param::new("scale", "1.0", "multiplies the estimate")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { scale: params.number("scale", "0 or more", |value| value >= 0.0)? })
    }
}

impl Kl for Mine {
    /// The estimate for one token, and its derivative by `log_prob`.
    fn divergence(&self, log_prob: f64, ref_log_prob: f64) -> (f64, f64) {
        let d = log_prob - ref_log_prob;
        (self.scale * 0.5 * d * d, self.scale * d)
    }
}

rlhf_core::export_plugins!(kl: Mine);
