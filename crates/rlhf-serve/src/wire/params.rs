//! Reads typed parameters from a JSON request body. Each parameter takes effect, cannot change the result, or is
//! rejected: none is silently ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::ApiError;

/// The maximum memory that a body may take once it is parsed, as [`estimate_parsed_bytes`] counts it.
const MAX_PARSED_BYTES: usize = 32 << 20;

/// These parameters only label a request, so any value is accepted.
const LABELS: [&str; 6] =
    ["metadata", "service_tier", "cache_control", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"];
/// These parameters are not supported. Each is accepted only with the given JSON value, which turns its feature off.
const UNSUPPORTED: [(&str, &str); 8] = [
    ("background", "false"),
    ("truncation", r#""disabled""#),
    ("top_logprobs", "0"),
    ("modalities", r#"["text"]"#),
    ("store", "false"),
    ("best_of", "1"),
    ("suffix", r#""""#),
    ("functions", "[]"),
];

/// The parameters of a request that have not been taken yet.
pub struct Params(Map<String, Value>);

impl Params {
    pub fn from_body(body: &[u8]) -> Result<Self, ApiError> {
        if estimate_parsed_bytes(body) > MAX_PARSED_BYTES {
            return Err(ApiError::new(413, "body_too_large", "the body has too many JSON values; send fewer at once"));
        }
        match serde_json::from_slice(body) {
            Ok(params) => Ok(Self(params)),
            Err(error) => Err(ApiError::new(400, "invalid_json", format!("the body is not a JSON object: {error}"))),
        }
    }

    /// Returns a parameter that is given and not null, without taking it.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    /// Removes a parameter and converts it with `parse`, which gets null if the parameter is missing.
    pub fn take_with<T>(&mut self, name: &str, parse: impl FnOnce(Value) -> anyhow::Result<T>) -> Result<T, ApiError> {
        let value = self.0.remove(name).unwrap_or_default();
        parse(value).map_err(|error| ApiError::invalid(name, error))
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        self.take_with(name, |value| Ok(serde_json::from_value(value)?))
    }

    pub fn take_flag(&mut self, name: &str) -> Result<bool, ApiError> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    pub fn take_in_range<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => Err(ApiError::invalid(
                name,
                format!("it is {value}, and must be from {} to {}", range.start(), range.end()),
            )),
            value => Ok(value),
        }
    }

    /// Rejects the request if any parameter that was not taken could change the result.
    pub fn reject_unsupported(self) -> Result<(), ApiError> {
        for (name, value) in self.0 {
            if value.is_null() || LABELS.contains(&name.as_str()) {
                continue;
            }
            let advice = match UNSUPPORTED.iter().find(|(unsupported, _)| *unsupported == name) {
                Some((_, off)) if equals_json(&value, off) => continue,
                Some((_, off)) => format!(", or give {off}"),
                None => String::new(),
            };
            let error = ApiError::invalid(&name, format!("rlhf does not support it; leave it out{advice}"));
            return Err(ApiError { code: "unsupported_parameter", ..error });
        }
        Ok(())
    }
}

/// Compares a value with JSON text. Numbers are compared by value, so 1 equals 1.0.
fn equals_json(value: &Value, json: &str) -> bool {
    let Ok(expected) = serde_json::from_str::<Value>(json) else { return false };
    if expected.is_number() { expected.as_f64() == value.as_f64() } else { expected == *value }
}

/// Estimates the memory of the parsed body, apart from the text of its strings. A body of tiny objects takes fifty
/// times its size.
fn estimate_parsed_bytes(body: &[u8]) -> usize {
    let mut bytes = body.iter();
    let mut is_in_string = false;
    let mut total = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b'{' | b'[' if !is_in_string => total += 384,
            b',' | b':' if !is_in_string => total += 64,
            _ => {}
        }
    }
    total
}
