//! The error for a rejected request, with the fields of an OpenAI API error.

use std::fmt;

#[derive(Debug)]
pub struct ApiError {
    /// The HTTP status code.
    pub status: u16,
    pub code: &'static str,
    /// The request parameter that is at fault.
    pub param: Option<String>,
    pub message: String,
}

impl ApiError {
    /// The code for a request that exceeds a limit on tokens or turns.
    pub const CONTEXT_LENGTH_EXCEEDED: &str = "context_length_exceeded";

    pub fn new(status: u16, code: &'static str, message: impl fmt::Display) -> Self {
        Self { status, code, param: None, message: format!("{message:#}") }
    }

    pub fn invalid(param: &str, message: impl fmt::Display) -> Self {
        Self { param: Some(param.into()), ..Self::new(400, "invalid_value", format!("`{param}`: {message:#}")) }
    }

    pub fn too_long(message: impl fmt::Display) -> Self {
        Self::new(400, Self::CONTEXT_LENGTH_EXCEEDED, message)
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}
