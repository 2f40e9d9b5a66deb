//! The final answer to a GSM8K problem (Cobbe et al. 2021, arXiv:2110.14168); verl's scorer for `openai/gsm8k`.
//!
//! Only the last 300 characters count. `strict` takes the last number that follows `#### `; `flexible` takes the last
//! number anywhere. Unlike verl, it compares numbers, so `18`, `18.` and `18.0` agree, and a number that the
//! length limit may have cut is no answer; `compare=string` is verl's way.
//! The ground truth may be GSM8K's own worked answer, which ends in `#### N`.

use regex::Regex;
use rlhf_core::{Needs, Param, Params, Plugin, Report, Response, Result, Reward};

use crate::number::{Decimal, final_answer};
use crate::text::{is_cut_number, last_characters};

const WINDOW: usize = 300;

pub struct Gsm8k {
    strict: bool,
    as_numbers: bool,
    score: f64,
    format_score: f64,
    candidate: Regex,
}

impl Plugin for Gsm8k {
    const NAME: &str = "gsm8k";
    const ABOUT: &str = "1 if the number after #### is the ground truth";
    const NEEDS: Needs = Needs::GROUND_TRUTH;
    const PARAMS: &[Param] = &[
        Param::new("method", "strict", "strict wants `#### ` before the number; flexible takes the last number"),
        Param::new("compare", "number", "number, or string for verl's comparison"),
        Param::new("score", "1.0", "for a right answer"),
        Param::new("format_score", "0.0", "for a wrong answer in the right form"),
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
    fn as_number(&self, truth: Option<&str>) -> Result<Option<Decimal>> {
        self.as_numbers.then(|| Decimal::ground_truth(truth)).transpose()
    }

    fn extract(&self, text: &str) -> Option<String> {
        let text = last_characters(text, WINDOW);
        let found: Vec<&str> = self.candidate.captures_iter(text).map(|c| c.extract::<1>().1[0]).collect();
        if self.strict {
            return found.last().map(|answer| answer.replace(',', ""));
        }
        // Punctuation matches too. verl passes over a lone full stop only, and falls back on it.
        let is_answer =
            |text: &&&str| if self.as_numbers { text.contains(|c: char| c.is_ascii_digit()) } else { **text != "." };
        let fallback = found.first().filter(|_| !self.as_numbers);
        found.iter().rfind(is_answer).or(fallback).map(|answer| answer.to_string())
    }
}

impl Reward for Gsm8k {
    const DATA_SOURCES: &[&str] = &["openai/gsm8k"];

    fn check_truth(&mut self, ground_truth: Option<&str>) -> Result<()> {
        self.as_number(ground_truth).map(drop)
    }

    fn score(&mut self, response: &Response, details: &mut Report) -> Result<f64> {
        let truth = self.as_number(response.ground_truth)?;
        let Some(answer) = self.extract(response.text) else { return Ok(0.0) };
        let last = self.candidate.find_iter(response.text).last();
        if self.as_numbers
            && last.is_some_and(|found| is_cut_number(response, found.as_str(), &response.text[found.end()..]))
        {
            return Ok(0.0);
        }
        let number = Decimal::parse(&answer).inspect(|number| number.report(details));
        let right = match truth {
            Some(truth) => number == Some(truth),
            None => response.ground_truth.is_some_and(|truth| final_answer(truth) == answer),
        };
        Ok(if right { self.score } else { self.format_score })
    }
}
