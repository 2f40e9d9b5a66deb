//! Numbers as people write them, compared exactly.

use rlhf_core::{Report, Result};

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
        let whole = whole.trim_start_matches('0');
        let fraction = fraction.trim_end_matches('0');
        let negative = text.starts_with('-') && !(whole.is_empty() && fraction.is_empty());
        Some(Self { negative, whole: whole.into(), fraction: fraction.into() })
    }

    /// Takes commas only as thousands separators, so that the list `1,2` is not the number 12.
    pub fn parse_strictly(text: &str) -> Option<Self> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let is_grouped = whole.trim_start_matches([' ', '-', '+']).split_once(',').is_none_or(|(first, rest)| {
            (1..=3).contains(&first.len()) && !first.starts_with('0') && rest.split(',').all(|group| group.len() == 3)
        });
        Self::parse(text).filter(|_| is_grouped && !fraction.contains(','))
    }

    /// Reports it as the answer that was given, by which validation takes a majority vote.
    pub fn report(&self, details: &mut Report) {
        let sign = if self.negative { "-" } else { "" };
        let value = format!("{sign}0{}.{}0", self.whole, self.fraction).parse::<f64>().unwrap_or_default();
        // Details must be finite as float32.
        details.add("pred", value.clamp(f32::MIN.into(), f32::MAX.into()));
    }

    /// A numerator and a denominator, if they fit.
    pub fn as_fraction(&self) -> Option<(i128, i128)> {
        let digits: i128 = format!("0{}{}", self.whole, self.fraction).parse().ok()?;
        Some((if self.negative { -digits } else { digits }, 10_i128.checked_pow(self.fraction.len().try_into().ok()?)?))
    }

    /// The row's ground truth. One that is no number could never be matched, which would pass for a poor model.
    pub fn ground_truth(truth: Option<&str>) -> Result<Self> {
        let truth = truth.ok_or("the row has no ground_truth")?;
        let advice = "give the bare number, or name another reward with --plugin";
        Self::parse(&final_answer(truth))
            .ok_or_else(|| format!("the ground_truth {truth:?} is not a number; {advice}").into())
    }
}

/// Of a worked answer that ends in `#### N`, that number as verl's script for GSM8K stores it. Any other is left alone.
pub fn final_answer(truth: &str) -> String {
    truth.rsplit_once("####").map_or(truth.into(), |(_, number)| number.trim().replace(',', ""))
}

/// Whether two short answers agree: as numbers if both are, else as text without space around it or a last full stop.
pub fn same_answer(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|text| text.trim().strip_suffix('.').unwrap_or(text.trim()));
    Decimal::parse_strictly(a).zip(Decimal::parse_strictly(b)).map_or(a == b, |(a, b)| a == b)
}
