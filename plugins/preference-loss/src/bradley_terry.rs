//! The loss of a reward model (Ouyang et al. 2022, arXiv:2203.02155), as in TRL's `RewardTrainer`.
//!
//! For scores `a` and `b`, a pair's loss is `-log σ(a - b - margin) + center_rewards_coefficient (a + b)²`.

use rlhf_core::{Needs, Pair, Param, Params, Plugin, PreferenceLoss, Result};

use crate::shared::{PairLoss, neg_log_sigmoid};

pub struct BradleyTerry {
    center_coef: f64,
}

impl Plugin for BradleyTerry {
    const NAME: &str = "bradley_terry";
    const ABOUT: &str = "Trains a reward model to score the chosen response higher, by the row's margin";
    const PARAMS: &[Param] = &[Param::new("center_rewards_coefficient", "0", "pulls the scores towards a mean of 0")];
    const NEEDS: Needs = Needs::SCORES;

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { center_coef: params.number("center_rewards_coefficient", "0 or more", |value| value >= 0.0)? })
    }
}

impl PreferenceLoss for BradleyTerry {
    fn loss(&self, pair: &Pair) -> PairLoss {
        let chosen = pair.chosen.score;
        let rejected = pair.rejected.score;
        let (value, derivative) = neg_log_sigmoid(chosen - rejected - pair.margin);
        let center_loss = self.center_coef * (chosen + rejected).powi(2);
        let center_derivative = 2.0 * self.center_coef * (chosen + rejected);
        (value + center_loss, [center_derivative + derivative, center_derivative - derivative])
    }
}
