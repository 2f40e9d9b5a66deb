//! 1 if the last `\boxed{}` holds the ground truth, else 0; for MATH (Hendrycks et al. 2021, arXiv:2103.03874).
//!
//! Integers, decimals and fractions are compared by exact value, so `0.5`, `1/2` and `\dfrac{2}{4}` agree. Anything
//! else is compared as text, without spacing and decoration. No algebra is done: `x+1` is not `1+x`.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use regex::Regex;
use rlhf_core::{Needs, Params, Plugin, Report, Response, Result, Reward};

use crate::number::Decimal;

pub struct Math {
    decoration: Regex,
    wrapper: Regex,
    bare_fraction: Regex,
    fraction: Regex,
}

impl Plugin for Math {
    const NAME: &str = "math";
    const ABOUT: &str = "1 if the last \\boxed{} holds the ground truth";
    const NEEDS: Needs = Needs::GROUND_TRUTH;

    fn new(_: &Params) -> Result<Self> {
        Ok(Self {
            decoration: Regex::new(r"\\left\b|\\right\b|\\[!,;: ]|\\?[$%]|\^\{?\\circ\}?|\s")?,
            wrapper: Regex::new(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")?,
            bare_fraction: Regex::new(r"\\frac(?:\{([^{}]*)\}|([0-9]))(?:\{([^{}]*)\}|([0-9]))")?,
            fraction: Regex::new(r"^(-?)\\frac\{([^{}]*)\}\{([^{}]*)\}$")?,
        })
    }
}

impl Reward for Math {
    const DATA_SOURCES: &[&str] = &["lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"];

    fn score(&mut self, response: &Response, details: &mut Report) -> Result<f64> {
        let (Some(answer), Some(truth)) = (last_boxed(response.text), response.ground_truth) else { return Ok(0.0) };
        let (answer, truth) = (self.normalise(answer), self.normalise(last_boxed(truth).unwrap_or(truth)));
        // What validation votes by: the value, or a number that stands for the text.
        let as_text = || BuildHasherDefault::<DefaultHasher>::new().hash_one(&answer) as f64;
        details.add("pred", self.value(&answer).map_or_else(as_text, |(top, bottom)| top as f64 / bottom as f64));
        let same_value = || {
            let ((a, b), (c, d)) = (self.value(&answer)?, self.value(&truth)?);
            Some(a.checked_mul(d)? == c.checked_mul(b)?)
        };
        Ok(same_value().unwrap_or(answer == truth).into())
    }
}

impl Math {
    fn normalise(&self, text: &str) -> String {
        let text = text.replace(r"\dfrac", r"\frac").replace(r"\tfrac", r"\frac").replace("{,}", ",");
        let text = self.wrapper.replace_all(&self.decoration.replace_all(&text, ""), "$1").into_owned();
        let text = self.bare_fraction.replace_all(&text, r"\frac{${1}${2}}{${3}${4}}");
        // `x=3` answers with 3.
        let text = text.split_once('=').filter(|(name, _)| name.len() == 1).map_or(&*text, |(_, value)| value);
        text.trim_end_matches('.').to_owned()
    }

    /// A numerator and a denominator.
    fn value(&self, text: &str) -> Option<(i128, i128)> {
        let (sign, top, bottom) = match self.fraction.captures(text).map(|found| found.extract().1) {
            Some([sign, top, bottom]) => (if sign.is_empty() { 1 } else { -1 }, top, bottom),
            None => text.split_once('/').map_or((1, text, "1"), |(top, bottom)| (1, top, bottom)),
        };
        let ((a, b), (c, d)) =
            (Decimal::parse_strictly(top)?.as_fraction()?, Decimal::parse_strictly(bottom)?.as_fraction()?);
        Some((a.checked_mul(d)?.checked_mul(sign)?, b.checked_mul(c).filter(|&denominator| denominator != 0)?))
    }
}

/// What the last `\boxed` holds, if its braces close.
fn last_boxed(text: &str) -> Option<&str> {
    let rest = text.rsplit_once(r"\boxed")?.1.trim_start().strip_prefix('{')?;
    let mut depth = 1;
    let end = rest.find(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0
    })?;
    Some(&rest[..end])
}
