//! Scores 1 if the whole response equals the ground truth, and 0 otherwise.
//!
//! Surrounding whitespace and a final full stop are ignored. If both texts are numbers, they are compared by value.

use rlhf_core::{Needs, Param, Params, Plugin, Report, Response, Result, Reward};

use crate::number::same_answer;
use crate::text::may_be_truncated_number;

pub struct ExactMatch {
    ignore_case: bool,
}

impl Plugin for ExactMatch {
    const NAME: &str = "exact_match";
    const ABOUT: &str = "1 if the whole response is the ground truth";
    const NEEDS: Needs = Needs::GROUND_TRUTH;
    const PARAMS: &[Param] = &[Param::new("ignore_case", "false", "whether letter case is ignored")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { ignore_case: params.get("ignore_case")? })
    }
}

impl Reward for ExactMatch {
    fn score(&mut self, response: &Response, _: &mut Report) -> Result<f64> {
        if may_be_truncated_number(response, response.text, "") {
            return Ok(0.0);
        }
        let fold_case = |text: &str| if self.ignore_case { text.to_lowercase() } else { text.to_owned() };
        let Some(truth) = response.ground_truth else { return Ok(0.0) };
        Ok(same_answer(&fold_case(response.text), &fold_case(truth)).into())
    }
}
