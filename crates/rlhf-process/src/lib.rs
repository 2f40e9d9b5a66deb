//! Helpers for other processes, and the Python subprocesses that run users' code. Internal to rlhf: nothing here is a
//! stable interface.

mod inspect;
pub mod python;

pub use inspect::{current_executable, descendants, executable_of};
