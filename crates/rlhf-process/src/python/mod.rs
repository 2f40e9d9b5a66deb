//! Python subprocesses that run users' code.
//!
//! The Python side is embedded in rlhf and sent over standard input, so nothing has to be installed. Each request and
//! each reply is one line of JSON. It may be preceded by an *attachment* for arrays: a line that gives a size, and then
//! that many raw bytes.

mod interpreter;
mod messages;
mod spawn;

pub use self::interpreter::{Interpreter, MAX_REPLY_BYTES};
pub use self::messages::{OutputTail, reply_result, reply_traceback, timeout_message};
pub use self::spawn::{PYTHON_VARIABLE, interpreter_candidates, set_child_environment};

/// The names and sources of a program's modules. A module may import `rlhf_common` and the modules before it. The last
/// module defines `main`.
pub type Program = &'static [(&'static str, &'static str)];

/// Embeds a [`Program`] from the Python files of these names, which are in the same folder as the calling file.
#[macro_export]
macro_rules! program {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!($name, ".py")))),+] };
}
