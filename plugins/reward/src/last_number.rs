//! Scores 1 if the last number in the response equals the ground truth, and 0 otherwise.
//!
//! A number may have thousands separators and decimals. A minus sign counts unless it follows a letter or a digit, so
//! the last number in `10-4` is 4. A number that the length limit may have cut short is not accepted.

use regex::Regex;
use rlhf_core::{Needs, Params, Plugin, Report, Response, Result, Reward};

use crate::number::Decimal;
use crate::text::may_be_truncated_number;

pub struct LastNumber {
    number: Regex,
}

impl Plugin for LastNumber {
    const NAME: &str = "last_number";
    const ABOUT: &str = "1 if the last number in the response is the ground truth";
    const NEEDS: Needs = Needs::GROUND_TRUTH;

    fn new(_: &Params) -> Result<Self> {
        let integer = r"(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)";
        Ok(Self { number: Regex::new(&format!(r"(?:(?-u:\B)-)?(?:{integer}(?:\.[0-9]+)?|(?-u:\B)\.[0-9]+)"))? })
    }
}

impl Reward for LastNumber {
    const DATA_SOURCES: &[&str] = &["arithmetic"];

    fn check_truth(&mut self, ground_truth: Option<&str>) -> Result<()> {
        Decimal::ground_truth(ground_truth).map(drop)
    }

    fn score(&mut self, response: &Response, details: &mut Report) -> Result<f64> {
        let last = self.number.find_iter(response.text).last();
        let complete =
            last.filter(|found| !may_be_truncated_number(response, found.as_str(), &response.text[found.end()..]));
        let answer = complete.and_then(|found| Decimal::parse(found.as_str()));
        if let Some(answer) = &answer {
            answer.report(details);
        }
        let truth = Decimal::ground_truth(response.ground_truth)?;
        Ok(f64::from(answer == Some(truth)))
    }
}
