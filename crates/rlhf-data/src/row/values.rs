//! Converts cells to numbers and lists, accepting the spellings that spreadsheets and pandas produce.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::record::{Record, parse_embedded_json, preview};

/// Converts a number, a boolean or a string to a number. Returns `None` unless the result is finite as a float32.
pub(super) fn finite_number(value: &Value) -> Option<f64> {
    let number = match value {
        Value::Number(number) => number.as_f64()?,
        Value::Bool(flag) => f64::from(*flag),
        Value::String(text) => parse_number(text.trim())?,
        _ => return None,
    };
    (number as f32).is_finite().then_some(number)
}

/// Parses a number, which may be `true` or `false`, or have a decimal comma.
fn parse_number(text: &str) -> Option<f64> {
    if let Ok(flag) = text.to_lowercase().parse::<bool>() {
        return Some(flag.into());
    }
    // `1,000` could mean one or a thousand, so it is not accepted.
    if let Some((whole, fraction)) = text.split_once(',')
        && (fraction.len() != 3 || whole.trim_start_matches('-') == "0")
    {
        return format!("{whole}.{fraction}").parse().ok();
    }
    text.parse().ok()
}

fn whole_number(value: &Value) -> Option<u64> {
    value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as u64)
}

pub(super) fn token_id(value: &Value) -> Option<u32> {
    whole_number(value)?.try_into().ok()
}

/// Converts a boolean, a 0 or a 1.
pub(super) fn mask_flag(value: &Value) -> Option<bool> {
    match whole_number(value) {
        Some(0) => Some(false),
        Some(1) => Some(true),
        _ => value.as_bool(),
    }
}

pub(super) fn log_prob(value: &Value) -> Option<f32> {
    let log_prob = finite_number(value)? as f32;
    // Rounding can leave the log-probability of a near-certain token slightly above 0.
    (log_prob <= 1e-5).then_some(log_prob)
}

/// Reads an optional column that must hold a finite number.
pub(super) fn number_column(record: Record, name: &str) -> Result<Option<f64>> {
    let Some(value) = record.get_or_nan(name)? else { return Ok(None) };
    let number =
        finite_number(value).with_context(|| format!("`{name}` is {}, not a finite number", preview(value)))?;
    Ok(Some(number))
}

/// Reads an optional column that must hold a list. `expected` describes a valid item, for the error message.
pub(super) fn list_column<T>(
    record: Record,
    name: &str,
    expected: &str,
    convert: impl Fn(&Value) -> Option<T>,
) -> Result<Option<Vec<T>>> {
    let Some(value) = record.get(name)? else { return Ok(None) };
    let Value::Array(items) = &*parse_embedded_json(value)? else {
        bail!("`{name}` is {}, not a list", preview(value))
    };
    let convert =
        |item| convert(item).with_context(|| format!("`{name}` holds {}, which is not {expected}", preview(item)));
    items.iter().map(convert).collect::<Result<_>>().map(Some)
}
