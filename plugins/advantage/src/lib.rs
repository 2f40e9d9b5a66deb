//! rlhf's advantage estimators, under verl's names. Internal: use them by name, or load the library.

mod gae;
mod grpo;
mod stats;

rlhf_core::export_plugins!(advantage: gae::Gae, advantage: grpo::Grpo);
