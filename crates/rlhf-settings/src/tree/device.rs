//! The settings of the device.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result};
use serde_json::Value;

use super::conditions::sampling;
use super::declare::{choices, section};
use crate::value::{POSITIVE, Setting, text};

section! {
    Gpu {
        /// Capture each decode step as a CUDA graph, and replay it.
        #[applies(sampling)]
        graphs: bool = true;
        /// At start-up each kernel is compared with its reference implementation. One that disagrees is replaced by
        /// the reference (`warn`) or stops the run (`fatal`). `off` skips the check.
        self_check: SelfCheck = SelfCheck::Warn;
        /// Kernels to replace by their slower reference implementations, by the names that `rlhf doctor` prints.
        use_reference: Vec<String> = Vec::new();
        /// A file of rlhf's kernels that you rebuilt with nvcc, to load instead of the embedded ones.
        kernels: Option<PathBuf> = None;
        /// The GPU's peak TFLOP/s, for computing MFU. By default it is the dense bfloat16 peak of a known GPU.
        peak_tflops: Option<f64> = None => POSITIVE;
    }
}

choices!(Compute { Auto = "auto", Float32 = "float32" | "fp32", Bfloat16 = "bfloat16" | "bf16" });
choices!(SelfCheck { Warn = "warn", Fatal = "fatal", Off = "off" | "false" });

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Device {
    Auto,
    Cpu,
    /// With no ordinal, each rank takes its own GPU.
    Cuda(Option<usize>),
}

impl FromStr for Device {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(None)),
            other => {
                let ordinal = other.strip_prefix("cuda:").and_then(|number| number.parse().ok());
                let ordinal = ordinal.context("it must be auto, cpu, cuda, or cuda with a number, as in cuda:1")?;
                Ok(Self::Cuda(Some(ordinal)))
            }
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => write!(f, "auto"),
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(None) => write!(f, "cuda"),
            Self::Cuda(Some(ordinal)) => write!(f, "cuda:{ordinal}"),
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
