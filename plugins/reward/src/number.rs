//! Numbers as people write them, compared exactly.

use rlhf_core::Result;

/// A decimal in one spelling, so that `18`, `18.`, `018.0` and `+18` are equal however many digits there are.
#[derive(Debug, PartialEq)]
pub struct Decimal {
    negative: bool,
    whole: String,
    fraction: String,
}

impl Decimal {
    /// Ignores commas, and full stops at the end.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().replace(',', "");
        let text = text.trim_end_matches('.');
        let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        if digits.is_empty() || !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let (whole, fraction) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
        let negative = text.starts_with('-') && !(whole.is_empty() && fraction.is_empty());
        Some(Self { negative, whole: whole.into(), fraction: fraction.into() })
    }

    /// The row's ground truth. One that is no number could never be matched, which would pass for a poor model.
    pub fn ground_truth(truth: Option<&str>) -> Result<Self> {
        let truth = truth.ok_or("the row has no ground_truth")?;
        let advice = "give the bare number, or name another reward with --plugin";
        Self::parse(truth).ok_or_else(|| format!("the ground_truth {truth:?} is not a number; {advice}").into())
    }
}
