//! The loss of a reward model (Ouyang et al. 2022, arXiv:2203.02155), as in TRL's `RewardTrainer`.
//!
//! For scores `a` and `b`, a pair's loss is `-log σ(a - b - margin) + center_rewards_coefficient (a + b)²`.

use rlhf_core::{Needs, Pair, Param, Params, Plugin, PreferenceLoss, Result};

use crate::gap::{Loss, logistic};

pub struct BradleyTerry {
    centring: f64,
}

impl Plugin for BradleyTerry {
    const NAME: &str = "bradley_terry";
    const ABOUT: &str = "Has a reward model score the chosen response higher, by the row's margin";
    const PARAMS: &[Param] = &[Param::new("center_rewards_coefficient", "0", "pulls the scores towards a mean of 0")];
    const NEEDS: Needs = Needs::SCORES;

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { centring: params.number("center_rewards_coefficient", "0 or more", |value| value >= 0.0)? })
    }
}

impl PreferenceLoss for BradleyTerry {
    fn loss(&self, pair: &Pair) -> Loss {
        let a = pair.chosen.score;
        let b = pair.rejected.score;
        let (value, slope) = logistic(a - b - pair.margin);
        let pull = 2.0 * self.centring * (a + b);
        (value + self.centring * (a + b).powi(2), [pull + slope, pull - slope])
    }
}
