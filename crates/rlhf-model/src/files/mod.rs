//! Reads and writes models and adapters in the formats of transformers and peft.

pub mod adapter;
mod adapter_export;
pub mod export;
pub(crate) mod fp8;
mod mxfp4;
pub mod reader;
pub mod state;
pub mod writer;
