//! 1 if the last `\boxed{}` holds the ground truth, else 0; for MATH (Hendrycks et al. 2021, arXiv:2103.03874).
//!
//! Integers, decimals and fractions are compared by exact value, so `0.5`, `1/2` and `\dfrac{2}{4}` agree. Anything
//! else is compared as text, without spacing, decoration and units. No algebra is done: `x+1` is not `1+x`.
//! `docs/rewards.md` lists where verl's `math_reward` differs.

/// A regular expression, written as for `format!`, and compiled once.
macro_rules! pattern {
    ($($format:tt)+) => {{
        static PATTERN: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new(&format!($($format)+)).expect("it is constant"));
        &*PATTERN
    }};
}

mod latex;
mod units;

use rlhf_core::{Needs, Params, Plugin, Report, Response, Result, Reward};

use self::latex::{Answer, last_boxed};
use crate::number::Decimal;
use crate::text::report_text;

pub struct Math;

impl Plugin for Math {
    const NAME: &str = "math";
    const ABOUT: &str = "1 if the last \\boxed{} holds the ground truth";
    const NEEDS: Needs = Needs::GROUND_TRUTH;

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl Reward for Math {
    const DATA_SOURCES: &[&str] = &["lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"];

    fn score(&mut self, response: &Response, details: &mut Report) -> Result<f64> {
        let (Some(answer), Some(truth)) = (last_boxed(response.text), response.ground_truth) else { return Ok(0.0) };
        let answer = Answer::parse(answer);
        let truth = Answer::parse(last_boxed(truth).unwrap_or(truth));
        match value(answer.without_unit()) {
            Some((top, bottom)) => details.add("pred", top as f64 / bottom as f64),
            None => report_text(answer.without_unit(), details),
        }
        Ok(agree(&answer, &truth).into())
    }
}

/// Either may leave out the name or the unit, but they may not give different ones.
fn agree(a: &Answer, b: &Answer) -> bool {
    let names_agree = a.name.as_ref().zip(b.name.as_ref()).is_none_or(|(a, b)| a.eq_ignore_ascii_case(b));
    let units_agree = a.quantity.as_ref().zip(b.quantity.as_ref()).is_none_or(|((_, a), (_, b))| a.may_equal(b));
    names_agree && (same(&a.whole, &b.whole) || (units_agree && same(a.without_unit(), b.without_unit())))
}

fn same(a: &str, b: &str) -> bool {
    let same_value = || {
        let ((a, b), (c, d)) = (value(a)?, value(b)?);
        Some(a.checked_mul(d)? == c.checked_mul(b)?)
    };
    same_value().unwrap_or_else(|| a.replace(", ", ",") == b.replace(", ", ","))
}

/// A numerator and a denominator, if the text is a number, a fraction or a mixed number.
fn value(text: &str) -> Option<(i128, i128)> {
    let number = |text: &str| Decimal::parse_strictly(text).filter(|_| !text.ends_with('.'))?.as_fraction();
    let forms =
        [pattern!(r"^(-?)([0-9]*)\\frac\{{([^{{}}]*)\}}\{{([^{{}}]*)\}}$"), pattern!(r"^(-?)([0-9]+ |)(.*)/(.*)$")];
    let Some((_, [sign, whole, top, bottom])) = forms.iter().find_map(|form| Some(form.captures(text)?.extract()))
    else {
        return number(text);
    };
    let (a, b) = number(top)?;
    let (c, d) = number(bottom)?;
    let mut top = a.checked_mul(d)?;
    let bottom = b.checked_mul(c).filter(|&bottom| bottom != 0)?;
    if !whole.is_empty() {
        // Only a proper fraction makes a mixed number: `2\frac{3}{2}` may be a product.
        let is_proper = (b, d) == (1, 1) && 0 < top && top < bottom;
        top = whole.trim().parse::<i128>().ok().filter(|_| is_proper)?.checked_mul(bottom)?.checked_add(top)?;
    }
    Some((if sign.is_empty() { top } else { -top }, bottom))
}
