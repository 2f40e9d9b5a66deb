//! Models and adapters on disk, as transformers and peft store them.

pub mod adapter;
pub mod export;
mod mxfp4;
pub mod reader;
pub mod state;
pub mod writer;
