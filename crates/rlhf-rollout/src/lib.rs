//! Sources of episodes, and the rewards that score them. Internal to rlhf: nothing here is a stable interface.
//!
//! Start at `sources/`. A *prompt* is a row of data, and a *group* is the episodes of one prompt.

pub mod completion;
mod dataset;
mod mixture;
mod order;
mod prepare;
mod python;
mod response;
pub mod rewards;
mod sampler;
mod scores;
pub mod server;
pub mod sources;
mod stop;
mod task;

pub use dataset::{Dataset, Use};
pub use order::Order;
pub use prepare::Preparer;
pub use sampler::Sampler;
pub use scores::ValidationScores;
pub use task::Task;
