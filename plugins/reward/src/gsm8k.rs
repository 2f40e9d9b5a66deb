//! Scores the final answer to a GSM8K problem (Cobbe et al. 2021, arXiv:2110.14168); verl's scorer for `openai/gsm8k`.
//!
//! Only the last 300 characters are searched. `method=strict` takes the last number that follows `#### `, and
//! `method=flexible` takes the last number anywhere. The ground truth may be a bare number, or GSM8K's worked solution,
//! which ends in `#### N`.
//!
//! Unlike verl, this plugin compares numbers by value, so `18`, `18.` and `18.0` agree, and it ignores a number that
//! the length limit may have cut short. `compare=string` gives verl's behaviour.

use regex::Regex;
use rlhf_core::{Needs, Param, Params, Plugin, Report, Response, Result, Reward};

use crate::number::{Decimal, final_answer};
use crate::text::{last_characters, may_be_truncated_number};

/// The answer must be within this many characters of the end of the response.
const SEARCHED_CHARACTERS: usize = 300;

pub struct Gsm8k {
    strict: bool,
    as_numbers: bool,
    score: f64,
    format_score: f64,
    /// Matches a possible answer, and captures its number.
    candidate: Regex,
}

impl Plugin for Gsm8k {
    const NAME: &str = "gsm8k";
    const ABOUT: &str = "1 if the number after #### is the ground truth";
    const NEEDS: Needs = Needs::GROUND_TRUTH;
    const PARAMS: &[Param] = &[
        Param::new("method", "strict", "strict requires `#### ` before the number; flexible takes the last number"),
        Param::new("compare", "number", "number compares by value; string compares the text, as verl does"),
        Param::new("score", "1.0", "the score of a correct answer"),
        Param::new("format_score", "0.0", "the score of a wrong answer in the correct format"),
    ];

    fn new(params: &Params) -> Result<Self> {
        let is_first = |name: &str, first: &str, second: &str| -> Result<bool> {
            match params.get::<String>(name)? {
                value if value == first || value == second => Ok(value == first),
                value => Err(format!("`{name}` must be {first} or {second}, not {value}").into()),
            }
        };
        let strict = is_first("method", "strict", "flexible")?;
        Ok(Self {
            strict,
            as_numbers: is_first("compare", "number", "string")?,
            score: params.number("score", "finite", |_| true)?,
            format_score: params.number("format_score", "finite", |_| true)?,
            candidate: Regex::new(if strict { "#### (-?[0-9.,]+)" } else { "(-?[0-9.,]+)" })?,
        })
    }
}

impl Gsm8k {
    /// Parses the ground truth as a number. Returns `None` if answers are compared as strings.
    fn numeric_truth(&self, truth: Option<&str>) -> Result<Option<Decimal>> {
        if self.as_numbers { Ok(Some(Decimal::ground_truth(truth)?)) } else { Ok(None) }
    }

    /// Returns the response's final answer, if it has one.
    fn extract(&self, text: &str) -> Option<String> {
        let text = last_characters(text, SEARCHED_CHARACTERS);
        let found: Vec<&str> = self.candidate.captures_iter(text).map(|c| c.extract::<1>().1[0]).collect();
        if self.strict {
            return found.last().map(|answer| answer.replace(',', ""));
        }
        // The flexible pattern also matches bare punctuation.
        let answer = if self.as_numbers {
            found.iter().rfind(|text| text.contains(|c: char| c.is_ascii_digit()))
        } else {
            // verl skips only a lone full stop, and falls back on it if there is nothing else.
            found.iter().rfind(|text| **text != ".").or(found.first())
        };
        answer.map(|answer| answer.to_string())
    }
}

impl Reward for Gsm8k {
    const DATA_SOURCES: &[&str] = &["openai/gsm8k"];

    fn check_truth(&mut self, ground_truth: Option<&str>) -> Result<()> {
        self.numeric_truth(ground_truth).map(drop)
    }

    fn score(&mut self, response: &Response, details: &mut Report) -> Result<f64> {
        let truth = self.numeric_truth(response.ground_truth)?;
        let Some(answer) = self.extract(response.text) else { return Ok(0.0) };
        let last = self.candidate.find_iter(response.text).last();
        if self.as_numbers
            && last
                .is_some_and(|found| may_be_truncated_number(response, found.as_str(), &response.text[found.end()..]))
        {
            return Ok(0.0);
        }
        let number = Decimal::parse(&answer);
        if let Some(number) = &number {
            number.report(details);
        }
        let is_correct = match truth {
            Some(truth) => number == Some(truth),
            None => response.ground_truth.is_some_and(|truth| final_answer(truth) == answer),
        };
        Ok(if is_correct { self.score } else { self.format_score })
    }
}
