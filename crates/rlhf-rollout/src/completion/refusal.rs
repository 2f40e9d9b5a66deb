//! Why a request is not answered, in the terms of OpenAI's API.

use std::fmt;

#[derive(Debug)]
pub struct Refusal {
    /// HTTP's.
    pub status: u16,
    pub code: &'static str,
    pub param: Option<String>,
    pub message: String,
}

impl Refusal {
    pub const TOO_LONG: &str = "context_length_exceeded";

    pub fn new(status: u16, code: &'static str, message: impl fmt::Display) -> Self {
        Self { status, code, param: None, message: format!("{message:#}") }
    }

    pub fn invalid(param: &str, message: impl fmt::Display) -> Self {
        Self { param: Some(param.into()), ..Self::new(400, "invalid_value", format!("`{param}`: {message:#}")) }
    }

    pub fn too_long(message: impl fmt::Display) -> Self {
        Self::new(400, Self::TOO_LONG, message)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}
