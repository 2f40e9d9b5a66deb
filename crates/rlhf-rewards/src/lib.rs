//! Scores episodes with plugins, Python functions, reward models, HTTP endpoints and judges. Internal to rlhf: nothing
//! here is a stable interface.
//!
//! Start at [`Rewards`], which adds up the scores of a run's rewards by weight, and then shapes them into token
//! rewards.

mod arguments;
mod endpoint;
mod failures;
mod function;
mod http;
mod judge;
mod outcomes;
mod plugin;
mod reward_model;
mod rewards;
mod scorer;
mod scoring;
mod shaping;
mod transcript;

pub use endpoint::RewardEndpoint;
pub use failures::{ScoringRound, too_many_failures};
pub use function::{PythonReward, locate_function, split_function_spec};
pub use judge::Judge;
pub use plugin::PluginReward;
pub use reward_model::ClassifierReward;
pub use rewards::Rewards;
pub use scorer::Scorer;
