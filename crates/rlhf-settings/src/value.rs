//! How a setting is declared, read from what the user gave, and written back.
//!
//! Values from the command line arrive as text, and the setting's type decides what the text means.

use std::ops::Deref;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::syntax::typed;

/// A part of the tree.
pub trait Section {
    /// Sets the setting at `key`, and says whether there is one.
    fn set(&mut self, key: &str, value: &Value) -> Result<bool>;

    fn entries(&self) -> Vec<Entry>;
}

pub struct Entry {
    pub key: String,
    pub value: Value,
    pub about: &'static str,
}

/// Declares a struct of settings: `name: Type = default => rule;`, then sections, or `..` and fields to take in.
macro_rules! section {
    (
        $name:ident { $($(#[doc = $about:literal])+ $field:ident: $type:ty = $default:expr $(=> $rule:ident)?;)* }
        $(..$flat:ident: $flat_type:ty = $flat_default:expr;)?
        $($section:ident: $section_type:ty),*
    ) => {
        #[derive(Clone, Debug)]
        pub struct $name {
            $($(#[doc = $about])+ pub $field: $type,)*
            $(pub $flat: $flat_type,)?
            $(pub $section: $section_type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* $($flat: $flat_default,)? $($section: Default::default(),)* }
            }
        }

        impl Section for $name {
            fn set(&mut self, key: &str, given: &Value) -> anyhow::Result<bool> {
                $(if key == stringify!($field) {
                    self.$field = value::Setting::read(given)?;
                    $(value::check(&value::Setting::write(&self.$field), $rule)?;)?
                    return Ok(true);
                })*
                $(if self.$flat.set(key, given)? {
                    return Ok(true);
                })?
                $(if let Some(rest) = key.strip_prefix(concat!(stringify!($section), ".")) {
                    return self.$section.set(rest, given);
                })*
                Ok(false)
            }

            fn entries(&self) -> Vec<Entry> {
                let own = [$(Entry {
                    key: stringify!($field).into(),
                    value: value::Setting::write(&self.$field),
                    about: concat!($($about),+).trim(),
                }),*];
                own.into_iter()
                    $(.chain(self.$flat.entries()))?
                    $(.chain(self.$section.entries().into_iter().map(|entry| {
                        Entry { key: format!("{}.{}", stringify!($section), entry.key), ..entry }
                    })))*
                    .collect()
            }
        }
    };
}
pub(crate) use section;

/// Declares an enum with each variant's name, and any other spellings.
macro_rules! choices {
    ($name:ident { $($variant:ident = $text:literal $(| $other:literal)*),+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum $name {
            $($variant),+
        }

        impl value::Setting for $name {
            fn read(given: &Value) -> anyhow::Result<Self> {
                match value::text(given).to_lowercase().as_str() {
                    $($text $(| $other)* => Ok(Self::$variant),)+
                    _ => anyhow::bail!("it must be one of {}", [$($text),+].join(", ")),
                }
            }

            fn write(&self) -> Value {
                match self {
                    $(Self::$variant => $text.into()),+
                }
            }
        }
    };
}
pub(crate) use choices;

/// Whether a number is allowed, and the rule in words.
type Rule = fn(f64) -> (bool, &'static str);

pub fn positive(number: f64) -> (bool, &'static str) {
    (number > 0.0, "above 0")
}

pub fn at_least_1(number: f64) -> (bool, &'static str) {
    (number >= 1.0, "at least 1")
}

pub fn not_negative(number: f64) -> (bool, &'static str) {
    (number >= 0.0, "0 or more")
}

pub fn fraction(number: f64) -> (bool, &'static str) {
    ((0.0..=1.0).contains(&number), "from 0 to 1")
}

pub fn a_duration(seconds: f64) -> (bool, &'static str) {
    (seconds > 0.0 && seconds <= 1e6, "above 0 and at most a million seconds")
}

pub fn a_float32(number: f64) -> (bool, &'static str) {
    ((number as f32).is_finite(), "within the range of float32")
}

pub fn below_1(number: f64) -> (bool, &'static str) {
    ((0.0..1.0).contains(&number), "at least 0 and below 1")
}

pub fn check(value: &Value, rule: Rule) -> Result<()> {
    let numbers = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    match numbers.iter().filter_map(Value::as_f64).map(rule).find(|(allowed, _)| !allowed) {
        Some((_, words)) => bail!("it must be {words}"),
        None => Ok(()),
    }
}

/// A value as a user would type it.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => format!("[{}]", items.iter().map(text).collect::<Vec<_>>().join(",")),
        other => other.to_string(),
    }
}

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

/// A list that is written as its item if it has only one, as it was before it could have more.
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
        let (low, high) = text.split_once('_').map_or((None, text), |(low, high)| (Some(low), high));
        let band = Self { low: low.map(bound).transpose()?, high: bound(high)? };
        ensure!(band.low.is_none_or(|low| low <= band.high), "its lower bound must not be above its upper one");
        Ok(band)
    }
}

impl Setting for Band {
    fn read(value: &Value) -> Result<Self> {
        text(value).parse()
    }

    fn write(&self) -> Value {
        // With a point in each, since YAML would read `1_2` as twelve.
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

pub fn is_within(key: &str, section: &str) -> bool {
    key.strip_prefix(section).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
