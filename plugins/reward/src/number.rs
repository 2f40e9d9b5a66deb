//! Parses decimal numbers in text, and compares them exactly.

use rlhf_core::{Report, Result};

/// A decimal number in canonical form, so that `18`, `18.`, `018.0` and `+18` are equal. It keeps its digits as text,
/// so there is no limit on their number and no rounding.
#[derive(Debug, PartialEq)]
pub struct Decimal {
    negative: bool,
    whole: String,
    fraction: String,
}

impl Decimal {
    /// Parses a number, ignoring all commas and any trailing full stops.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().replace(',', "");
        let text = text.trim_end_matches('.');
        let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        if digits.is_empty() || !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let whole = whole.trim_start_matches('0');
        let fraction = fraction.trim_end_matches('0');
        let negative = text.starts_with('-') && !(whole.is_empty() && fraction.is_empty());
        Some(Self { negative, whole: whole.into(), fraction: fraction.into() })
    }

    /// Parses a number in which commas may only be thousands separators, so that the list `1,2` is not read as 12.
    pub fn parse_strictly(text: &str) -> Option<Self> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let is_grouped = whole.trim_start_matches([' ', '-', '+']).split_once(',').is_none_or(|(first, rest)| {
            (1..=3).contains(&first.len()) && !first.starts_with('0') && rest.split(',').all(|group| group.len() == 3)
        });
        if is_grouped && !fraction.contains(',') { Self::parse(text) } else { None }
    }

    /// Reports the number as the detail `pred`, which validation uses for majority voting.
    pub fn report(&self, details: &mut Report) {
        let sign = if self.negative { "-" } else { "" };
        let value = format!("{sign}0{}.{}0", self.whole, self.fraction).parse::<f64>().unwrap_or_default();
        // Details must be finite as float32.
        details.add("pred", value.clamp(f32::MIN.into(), f32::MAX.into()));
    }

    /// Returns the number as a numerator and a denominator, or `None` if either overflows.
    pub fn as_fraction(&self) -> Option<(i128, i128)> {
        let digits: i128 = format!("0{}{}", self.whole, self.fraction).parse().ok()?;
        let numerator = if self.negative { -digits } else { digits };
        let denominator = 10_i128.checked_pow(self.fraction.len().try_into().ok()?)?;
        Some((numerator, denominator))
    }

    /// Parses a row's ground truth. One that is not a number is an error, because no response could match it, and the
    /// low reward would look like the model's fault.
    pub fn ground_truth(truth: Option<&str>) -> Result<Self> {
        let truth = truth.ok_or("the row has no ground_truth")?;
        let advice = "give the bare number, or name another reward with --plugin";
        Self::parse(&final_answer(truth))
            .ok_or_else(|| format!("the ground_truth {truth:?} is not a number; {advice}").into())
    }
}

/// Extracts `N` from a worked solution that ends in `#### N`, as verl's GSM8K preprocessing does. Any other text is
/// returned unchanged.
pub fn final_answer(truth: &str) -> String {
    truth.rsplit_once("####").map_or(truth.into(), |(_, number)| number.trim().replace(',', ""))
}

/// Returns whether two short answers agree, ignoring surrounding whitespace and a final full stop. They are compared by
/// value if both are numbers, and otherwise as text.
pub fn same_answer(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|text| text.trim().strip_suffix('.').unwrap_or(text.trim()));
    match (Decimal::parse_strictly(a), Decimal::parse_strictly(b)) {
        (Some(a), Some(b)) => a == b,
        _ => a == b,
    }
}
