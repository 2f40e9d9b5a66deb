use rlhf_core::{Needs, Param, Params, Plugin, Report, Response, Result, Reward};

struct Mine {
    score: f64,
}

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "A fixed score if the response holds the ground truth";
    const NEEDS: Needs = Needs::GROUND_TRUTH;
    const PARAMS: &[Param] = &[Param::new("score", "1.0", "for a right answer")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { score: params.number("score", "0 or more", |value| value >= 0.0)? })
    }
}

impl Reward for Mine {
    fn score(&mut self, response: &Response, _details: &mut Report) -> Result<f64> {
        let is_right = response.ground_truth.is_some_and(|truth| response.text.contains(truth));
        Ok(if is_right { self.score } else { 0.0 })
    }
}

rlhf_core::export_plugins!(reward: Mine);
