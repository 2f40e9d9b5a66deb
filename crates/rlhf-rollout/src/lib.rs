//! Datasets, sources of episodes, and multi-turn tasks. Internal to rlhf: nothing here is a stable interface.
//!
//! Start at [`sources`], which produce each training step's batch. A *row* of a dataset holds one prompt, an *example*
//! is a tokenized row, and a *group* is the episodes of one prompt.

mod dataset;
mod mixture;
mod order;
mod prepare;
mod python;
mod roles;
mod row_generator;
mod sampled_episode;
mod sampler;
pub mod sources;
mod task;
mod tool_catalog;
mod validation_metrics;

pub use dataset::{DataPurpose, Dataset};
pub use order::BatchOrder;
pub use prepare::Preprocessor;
pub use row_generator::RowGenerator;
pub use sampler::Sampler;
pub use task::{ChatTools, ModelLoader, Task};
pub use tool_catalog::TaskTools;
pub use validation_metrics::ValidationScores;
