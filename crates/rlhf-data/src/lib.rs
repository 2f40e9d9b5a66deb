//! The hub, data files, tokenizers and chat templates. Internal to rlhf: nothing here is a stable interface.

pub mod arithmetic;
mod arrow;
mod files;
mod hub;
mod row;
mod template;
mod tokenizer;
mod trajectories;

pub use files::{Origin, Source, read_rows};
pub use hub::{ModelFiles, OnDownload};
pub use row::{Columns, Message, Row};
pub use tokenizer::Tokenizer;
pub use trajectories::{Provenance, TrajectoryWriter};
