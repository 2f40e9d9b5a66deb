//! The plugin errors that callers need to tell apart from other failures.

use std::fmt;

/// An error that a plugin returned on purpose, as opposed to a panic or an invalid output.
#[derive(Debug)]
pub(crate) struct PluginError(pub String);

impl fmt::Display for PluginError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for PluginError {}

/// A call exceeded its timeout. Every later call on that instance fails with the same error.
#[derive(Clone, Debug)]
pub struct PluginTimeout(pub(crate) String);

impl fmt::Display for PluginTimeout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for PluginTimeout {}
