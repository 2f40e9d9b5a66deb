//! Models and adapters on disk, as transformers and peft store them.

pub mod adapter;
pub mod export;
pub mod reader;
pub mod state;
pub mod writer;
