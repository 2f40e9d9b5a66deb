use rlhf_core::{Param, Params, Plugin, Response, Result, Shaper};

struct Mine {
    bonus: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "A bonus for ending before the limit";
    const PARAMS: &[Param] = &[Param::new("bonus", "0.1", "added to the reward")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { bonus: params.number("bonus", "0 or more", |value| value >= 0.0)? })
    }
}

impl Shaper for Mine {
    fn shape(&mut self, response: &Response, rewards: &mut [f32]) -> Result<()> {
        if !response.truncated {
            rewards[response.last_token()] += self.bonus as f32;
        }
        Ok(())
    }
}

rlhf_core::export_plugins!(shaper: Mine);
