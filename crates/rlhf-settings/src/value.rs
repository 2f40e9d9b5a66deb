//! How the value of a setting is read from what the user gave, checked, and written back.
//!
//! Values from the command line arrive as text, and the setting's type decides what the text means.

use std::ops::Deref;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use crate::syntax::typed;

/// The numbers that a setting accepts.
#[derive(Clone, Copy)]
pub struct Range {
    contains: fn(f64) -> bool,
    /// The range in words. It completes the sentence "it must be ...".
    description: &'static str,
}

pub const POSITIVE: Range = Range { contains: |number| number > 0.0, description: "above 0" };
pub const AT_LEAST_1: Range = Range { contains: |number| number >= 1.0, description: "at least 1" };
pub const NOT_NEGATIVE: Range = Range { contains: |number| number >= 0.0, description: "0 or more" };
pub const FRACTION: Range = Range { contains: |number| (0.0..=1.0).contains(&number), description: "from 0 to 1" };
pub const BELOW_1: Range =
    Range { contains: |number| (0.0..1.0).contains(&number), description: "at least 0 and below 1" };
pub const SECONDS: Range =
    Range { contains: |number| number > 0.0 && number <= 1e6, description: "above 0 and at most a million seconds" };
pub const FLOAT32: Range =
    Range { contains: |number| (number as f32).is_finite(), description: "within the range of float32" };

/// Checks a number, or each number in a list.
pub fn check_range(value: &Value, range: Range) -> Result<()> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    ensure!(items.iter().filter_map(Value::as_f64).all(range.contains), "it must be {}", range.description);
    Ok(())
}

/// Formats a value as a user would type it.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => format!("[{}]", items.iter().map(text).collect::<Vec<_>>().join(",")),
        other => other.to_string(),
    }
}

/// A type that a setting can have.
pub trait Setting: Sized {
    fn read(value: &Value) -> Result<Self>;

    fn write(&self) -> Value;

    /// Whether the value means "not set".
    fn is_unset(value: &Value) -> bool {
        value.is_null()
    }
}

impl Setting for bool {
    fn read(value: &Value) -> Result<Self> {
        typed(value).as_bool().context("it must be true or false")
    }

    fn write(&self) -> Value {
        (*self).into()
    }
}

impl Setting for f64 {
    fn read(value: &Value) -> Result<Self> {
        typed(value).as_f64().context("it must be a finite number")
    }

    fn write(&self) -> Value {
        (*self).into()
    }
}

impl Setting for u64 {
    fn read(value: &Value) -> Result<Self> {
        let number = typed(value);
        let whole = number.as_f64().filter(|number| (0.0..1e15).contains(number) && number.fract() == 0.0);
        number.as_u64().or(whole.map(|number| number as u64)).context("it must be a whole number, 0 or more")
    }

    fn write(&self) -> Value {
        (*self).into()
    }
}

impl Setting for usize {
    /// Counts are bounded, so that products of two cannot overflow.
    fn read(value: &Value) -> Result<Self> {
        let count = u64::read(value)?;
        ensure!(count <= i32::MAX as u64, "it must be at most {}", i32::MAX);
        Ok(count as usize)
    }

    fn write(&self) -> Value {
        (*self).into()
    }

    /// verl writes -1 for no limit.
    fn is_unset(value: &Value) -> bool {
        value.is_null() || typed(value) == -1
    }
}

impl Setting for String {
    fn read(value: &Value) -> Result<Self> {
        ensure!(!value.is_null() && !value.is_array() && !value.is_object(), "it must be one piece of text");
        ensure!(value != "", "it must not be empty");
        Ok(text(value))
    }

    fn write(&self) -> Value {
        self.as_str().into()
    }
}

impl Setting for PathBuf {
    fn read(value: &Value) -> Result<Self> {
        Ok(rlhf_data::expand_home(&String::read(value)?).into())
    }

    fn write(&self) -> Value {
        self.to_string_lossy().into()
    }
}

impl<T: Setting> Setting for Option<T> {
    fn read(value: &Value) -> Result<Self> {
        if T::is_unset(value) { Ok(None) } else { T::read(value).map(Some) }
    }

    fn write(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::write)
    }
}

impl<T: Setting> Setting for Vec<T> {
    fn read(value: &Value) -> Result<Self> {
        match value {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => items.iter().map(T::read).collect(),
            single => Ok(vec![T::read(single)?]),
        }
    }

    fn write(&self) -> Value {
        self.iter().map(T::write).collect()
    }
}

/// A list that is written as a plain value when it has one item, which is how stored runs hold it.
#[derive(Clone, Debug, Default)]
pub struct OneOrMore<T>(pub Vec<T>);

impl<T> Deref for OneOrMore<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T: Setting> Setting for OneOrMore<T> {
    fn read(value: &Value) -> Result<Self> {
        Vec::read(value).map(Self)
    }

    fn write(&self) -> Value {
        if self.len() > 1 { self.0.write() } else { self.first().map_or(Value::Null, T::write) }
    }
}

impl Setting for [f64; 2] {
    fn read(value: &Value) -> Result<Self> {
        Vec::read(value)?.try_into().ok().context("it must be two numbers, as in [0.9,0.999]")
    }

    fn write(&self) -> Value {
        self.to_vec().write()
    }
}

/// A threshold as verl writes it: `HIGH`, or `LOW_HIGH`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Band {
    pub low: Option<f64>,
    pub high: f64,
}

impl std::str::FromStr for Band {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let bound = |text: &str| {
            let number = text.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0);
            number.context("it must be a number above 0, or two as in 0.5_2.0")
        };
        let band = match text.split_once('_') {
            Some((low, high)) => Self { low: Some(bound(low)?), high: bound(high)? },
            None => Self { low: None, high: bound(text)? },
        };
        ensure!(band.low.is_none_or(|low| low <= band.high), "its lower bound must not be above its upper one");
        Ok(band)
    }
}

impl Setting for Band {
    fn read(value: &Value) -> Result<Self> {
        text(value).parse()
    }

    fn write(&self) -> Value {
        // Each bound gets a decimal point, since YAML would read `1_2` as twelve.
        self.low.map_or(self.high.into(), |low| format!("{low:?}_{:?}", self.high).into())
    }
}

impl Setting for Map<String, Value> {
    fn read(value: &Value) -> Result<Self> {
        value.as_object().cloned().context("it must be a mapping, as in {name:value}")
    }

    fn write(&self) -> Value {
        self.clone().into()
    }
}

/// Splits at the first `separator`, if there is one.
pub fn split_optional(text: &str, separator: char) -> (&str, Option<&str>) {
    match text.split_once(separator) {
        Some((before, after)) => (before, Some(after)),
        None => (text, None),
    }
}

/// Sets the value at a dotted path, and replaces any scalar that is in the way.
pub fn insert(map: &mut Map<String, Value>, path: &str, value: Value) {
    let Some((first, rest)) = path.split_once('.') else {
        map.insert(path.into(), value);
        return;
    };
    let entry = map.entry(first).or_insert(Value::Null);
    let mut inner = if let Value::Object(inner) = entry.take() { inner } else { Map::new() };
    insert(&mut inner, rest, value);
    *entry = inner.into();
}

/// Whether a dotted `key` is `section` itself or lies below it.
pub fn is_within(key: &str, section: &str) -> bool {
    key.strip_prefix(section).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
