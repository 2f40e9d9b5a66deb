//! Scores 1 if the last `\boxed{}` matches the ground truth, and 0 otherwise. It is meant for the MATH dataset
//! (Hendrycks et al. 2021, arXiv:2103.03874).
//!
//! Integers, decimals and fractions are compared by exact value, so `0.5`, `1/2` and `\dfrac{2}{4}` agree. Anything
//! else is compared as text, ignoring spacing, formatting commands and units. No algebra is done, so `x+1` does not
//! match `1+x`. `docs/rewards.md` lists the differences from verl's `math_reward`.

/// Returns a regular expression that is compiled on first use. The arguments are those of `format!`.
macro_rules! pattern {
    ($($format:tt)+) => {{
        static PATTERN: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new(&format!($($format)+)).expect("the pattern is a valid constant"));
        &*PATTERN
    }};
}

mod latex;
mod units;

use rlhf_core::{Needs, Params, Plugin, Report, Response, Result, Reward};

use self::latex::{Answer, last_boxed};
use crate::number::Decimal;
use crate::text::report_answer_hash;

pub struct Math;

impl Plugin for Math {
    const NAME: &str = "math";
    const ABOUT: &str = "1 if the last \\boxed{} matches the ground truth";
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
        match as_fraction(answer.without_unit()) {
            Some((numerator, denominator)) => details.add("pred", numerator as f64 / denominator as f64),
            None => report_answer_hash(answer.without_unit(), details),
        }
        Ok(agree(&answer, &truth).into())
    }
}

/// Returns whether two answers are equivalent. Either may omit the variable name or the unit, but they must not give
/// different ones.
fn agree(a: &Answer, b: &Answer) -> bool {
    let names_agree = a.name.as_ref().zip(b.name.as_ref()).is_none_or(|(a, b)| a.eq_ignore_ascii_case(b));
    let units_agree = a.quantity.as_ref().zip(b.quantity.as_ref()).is_none_or(|((_, a), (_, b))| a.may_equal(b));
    names_agree && (are_equal(&a.whole, &b.whole) || (units_agree && are_equal(a.without_unit(), b.without_unit())))
}

/// Compares two canonical texts by value if both are rational numbers, and otherwise as text.
fn are_equal(a: &str, b: &str) -> bool {
    let equal_by_value = || {
        let (a_numerator, a_denominator) = as_fraction(a)?;
        let (b_numerator, b_denominator) = as_fraction(b)?;
        Some(a_numerator.checked_mul(b_denominator)? == b_numerator.checked_mul(a_denominator)?)
    };
    equal_by_value().unwrap_or_else(|| a.replace(", ", ",") == b.replace(", ", ","))
}

/// Parses a decimal, a fraction or a mixed number into a numerator and a denominator.
fn as_fraction(text: &str) -> Option<(i128, i128)> {
    let number = |text: &str| Decimal::parse_strictly(text).filter(|_| !text.ends_with('.'))?.as_fraction();
    let forms =
        [pattern!(r"^(-?)([0-9]*)\\frac\{{([^{{}}]*)\}}\{{([^{{}}]*)\}}$"), pattern!(r"^(-?)([0-9]+ |)(.*)/(.*)$")];
    let Some((_, [sign, whole, top, bottom])) = forms.iter().find_map(|form| Some(form.captures(text)?.extract()))
    else {
        return number(text);
    };
    // Both parts of the fraction may be decimals, each of which is digits over a power of ten.
    let (top_digits, top_scale) = number(top)?;
    let (bottom_digits, bottom_scale) = number(bottom)?;
    let mut numerator = top_digits.checked_mul(bottom_scale)?;
    let denominator = top_scale.checked_mul(bottom_digits)?;
    if denominator == 0 {
        return None;
    }
    if !whole.is_empty() {
        // Only a proper fraction makes a mixed number: `2\frac{3}{2}` may be a product.
        let is_proper = top_scale == 1 && bottom_scale == 1 && 0 < numerator && numerator < denominator;
        if !is_proper {
            return None;
        }
        let whole: i128 = whole.trim().parse().ok()?;
        numerator = whole.checked_mul(denominator)?.checked_add(numerator)?;
    }
    Some((if sign.is_empty() { numerator } else { -numerator }, denominator))
}
