//! Formats values as Python does, in `str`, `json.dumps` and `strftime`.

use std::borrow::Cow;
use std::fmt::Write;

use chrono::NaiveDateTime;
use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};

use super::{charge, failure};
use crate::limits;

pub fn str<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => Ok(value.as_str().unwrap_or_default().into()),
        _ => ValueFormatter::default().format(state, value).map(Cow::Owned),
    }
}

/// Formats a value as Python's `repr` does, or as `json.dumps` does if `json` is set.
pub struct ValueFormatter {
    pub json: bool,
    pub ensure_ascii: bool,
    pub sort_keys: bool,
    pub indent: Option<String>,
    /// The separator between items, and the one after a key.
    pub separators: [String; 2],
}

impl Default for ValueFormatter {
    fn default() -> Self {
        Self {
            json: false,
            ensure_ascii: false,
            sort_keys: false,
            indent: None,
            separators: [", ".into(), ": ".into()],
        }
    }
}

impl ValueFormatter {
    pub fn format(&self, state: &State, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        self.write(state, value, 0, &mut text)?;
        Ok(text)
    }

    fn write(&self, state: &State, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        if depth > 2 * limits::MAX_DEPTH {
            return Err(failure("a value is nested too deeply"));
        }
        charge(state, 64 + value.as_str().map_or(0, str::len))?;
        match value.kind() {
            ValueKind::Number if !value.is_integer() => out.push_str(&float(f64::try_from(value.clone())?, self.json)),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.write_items(state, value, depth, out)?,
            _ if !self.json => write!(out, "{value:?}")?,
            ValueKind::Undefined => return Err(failure("tojson was given something undefined")),
            _ => {
                for c in serde_json::to_string(value).map_err(failure)?.chars() {
                    if self.ensure_ascii && c > '~' {
                        c.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}"))?;
                    } else {
                        out.push(c);
                    }
                }
            }
        }
        Ok(())
    }

    fn write_items(&self, state: &State, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let is_tuple = value.is_tuple() && !self.json;
        let mut items =
            value.try_iter()?.map(|item| charge(state, 64).map(|()| item)).collect::<Result<Vec<_>, _>>()?;
        if is_map && self.sort_keys {
            items.sort();
        }
        let new_line = |depth: usize, out: &mut String| {
            let Some(indent) = self.indent.as_ref().filter(|_| !items.is_empty()) else { return Ok(()) };
            charge(state, indent.len() * depth)?;
            Ok::<_, Error>(write!(out, "\n{}", indent.repeat(depth))?)
        };
        let [open, close] = match (is_map, is_tuple) {
            (true, _) => ["{", "}"],
            (_, true) => ["(", if items.len() == 1 { ",)" } else { ")" }],
            _ => ["[", "]"],
        };
        out.push_str(open);
        for (at, item) in items.iter().enumerate() {
            charge(state, self.separators[0].len() + self.separators[1].len())?;
            if at > 0 {
                out.push_str(&self.separators[0]);
            }
            new_line(depth + 1, out)?;
            if is_map && self.json && item.kind() != ValueKind::String {
                // JSON keys must be strings.
                let key = Value::from(self.format(state, item)?);
                self.write(state, &key, depth + 1, out)?;
            } else {
                self.write(state, item, depth + 1, out)?;
            }
            if is_map {
                out.push_str(&self.separators[1]);
                self.write(state, &value.get_item(item)?, depth + 1, out)?;
            }
        }
        new_line(depth, out)?;
        out.push_str(close);
        Ok(())
    }
}

/// Formats a float. Rust and Python switch to an exponent at the same magnitudes, but Python's has a sign and at least
/// two digits.
fn float(number: f64, json: bool) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None if json => text.replace("inf", "Infinity"),
        None => text.to_lowercase(),
    }
}

/// Formats a time as Python's `datetime.now()` would: it has no time zone, and `%f` is in microseconds.
pub fn strftime(now: NaiveDateTime, format: &str) -> Result<String, Error> {
    let for_chrono = |piece: &str| piece.replace("%f", "%6f").replace("%z", "").replace("%Z", "");
    let format = format.split("%%").map(for_chrono).collect::<Vec<_>>().join("%%");
    let mut text = String::new();
    now.format(&format).write_to(&mut text).map_err(|_| failure("strftime_now's format is not valid"))?;
    Ok(text)
}
