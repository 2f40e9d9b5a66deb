//! The settings, and verl's keys for them. Internal to rlhf: nothing here is a stable interface.
//!
//! `tree/` declares them, `resolve/` reads what the user gave, and a [`Config`] is the result.

mod config;
mod reference;
mod resolve;
pub mod syntax;
mod tree;
mod value;
mod verl;

pub use config::Config;
pub use reference::{reference, verl_reference};
pub use resolve::Inputs;
pub use tree::*;
pub use value::{Band, Entry, Section, is_within};
pub use verl::our_key;
