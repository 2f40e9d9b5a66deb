//! 1 if the last number in the response equals the ground truth, else 0.
//!
//! A number may have thousands separators and decimals. A minus sign counts unless it follows a letter or a digit,
//! so `10-4` ends in 4. A number that the length limit may have cut is no answer.

use regex::Regex;
use rlhf_core::{Needs, Params, Plugin, Report, Response, Result, Reward};

use crate::number::Decimal;
use crate::text::is_cut_number;

pub struct LastNumber {
    number: Regex,
}

impl Plugin for LastNumber {
    const NAME: &str = "last_number";
    const ABOUT: &str = "1 if the last number in the response is the ground truth";
    const NEEDS: Needs = Needs::GROUND_TRUTH;

    fn new(_: &Params) -> Result<Self> {
        let whole = r"(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)";
        Ok(Self { number: Regex::new(&format!(r"(?:(?-u:\B)-)?(?:{whole}(?:\.[0-9]+)?|(?-u:\B)\.[0-9]+)"))? })
    }
}

impl Reward for LastNumber {
    const DATA_SOURCES: &[&str] = &["arithmetic"];

    fn check_truth(&mut self, ground_truth: Option<&str>) -> Result<()> {
        Decimal::ground_truth(ground_truth).map(drop)
    }

    fn score(&mut self, response: &Response, details: &mut Report) -> Result<f64> {
        let last = self.number.find_iter(response.text).last();
        let whole = last.filter(|found| !is_cut_number(response, found.as_str(), &response.text[found.end()..]));
        let answer = whole.and_then(|found| Decimal::parse(found.as_str()));
        answer.iter().for_each(|answer| answer.report(details));
        Ok(f64::from(answer == Some(Decimal::ground_truth(response.ground_truth)?)))
    }
}
