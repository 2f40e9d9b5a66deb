//! The model families: what their configs say, and which layers they have under which names.

pub mod builder;
pub mod config;
pub mod encoder;
pub mod rope;
