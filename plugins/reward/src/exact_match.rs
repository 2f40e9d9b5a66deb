//! 1 if the whole response is the ground truth, else 0.
//!
//! Space around either, and a full stop at the end, do not count. Two numbers are compared as numbers.

use rlhf_core::{Needs, Param, Params, Plugin, Report, Response, Result, Reward};

use crate::number::same_answer;
use crate::text::is_cut_number;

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
        if is_cut_number(response, response.text, "") {
            return Ok(0.0);
        }
        let fold = |text: &str| if self.ignore_case { text.to_lowercase() } else { text.to_owned() };
        Ok(response.ground_truth.is_some_and(|truth| same_answer(&fold(response.text), &fold(truth))).into())
    }
}
