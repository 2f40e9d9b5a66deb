//! The setting `device`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::value::{Setting, text};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Device {
    Auto,
    Cpu,
    /// With no number, each rank takes its own.
    Cuda(Option<usize>),
}

impl FromStr for Device {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(None)),
            other => other
                .strip_prefix("cuda:")
                .and_then(|number| number.parse().ok())
                .map(|number| Self::Cuda(Some(number))),
        }
        .context("it must be auto, cpu, cuda, or cuda with a number, as in cuda:1")
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => write!(f, "auto"),
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(None) => write!(f, "cuda"),
            Self::Cuda(Some(number)) => write!(f, "cuda:{number}"),
        }
    }
}

impl Setting for Device {
    fn read(value: &Value) -> Result<Self> {
        text(value).parse()
    }

    fn write(&self) -> Value {
        self.to_string().into()
    }
}
