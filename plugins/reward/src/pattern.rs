//! A reward from a regular expression, in the syntax of Rust's `regex` crate.
//!
//! If the pattern has a capture group, the score is 1 when the first group of the last match equals the ground truth,
//! compared as in `exact_match`. Without a group, the score is 1 when the pattern matches anywhere, and rows need no
//! ground truth.

use regex::Regex;
use rlhf_core::{Param, Params, Plugin, Report, Response, Result, Reward};

use crate::number::same_answer;
use crate::text::may_be_truncated_number;

pub struct Pattern {
    pattern: Regex,
}

impl Plugin for Pattern {
    const NAME: &str = "regex";
    const ABOUT: &str = "1 if a pattern matches, and any group that it captures is the ground truth";
    const PARAMS: &[Param] = &[Param::new("pattern", r"(?i)answer(?: is|:)\s*(\S+)", "the regular expression")];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { pattern: Regex::new(&params.get::<String>("pattern")?)? })
    }
}

impl Reward for Pattern {
    fn check_truth(&mut self, ground_truth: Option<&str>) -> Result<()> {
        if self.pattern.captures_len() > 1 && ground_truth.is_none() {
            return Err("the pattern has a group, and the row has no ground_truth to compare it with; \
                write (?:...) to only match"
                .into());
        }
        Ok(())
    }

    fn score(&mut self, response: &Response, _: &mut Report) -> Result<f64> {
        let Some(last) = self.pattern.captures_iter(response.text).last() else { return Ok(0.0) };
        let has_capture_group = last.len() > 1;
        if !has_capture_group {
            return Ok(1.0);
        }
        let (Some(answer), Some(truth)) = (last.get(1), response.ground_truth) else { return Ok(0.0) };
        if may_be_truncated_number(response, answer.as_str(), &response.text[answer.end()..]) {
            return Ok(0.0);
        }
        Ok(same_answer(answer.as_str(), truth).into())
    }
}
