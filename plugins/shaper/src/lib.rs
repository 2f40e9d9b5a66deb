//! rlhf's reward shapers.
//!
//! This crate has no Rust API. Select its plugins by name, or load its shared library.

mod clip_reward;
mod length_penalty;
mod repetition_penalty;
mod truncation_penalty;

rlhf_core::export_plugins!(
    shaper: length_penalty::LengthPenalty,
    shaper: repetition_penalty::RepetitionPenalty,
    shaper: truncation_penalty::TruncationPenalty,
    shaper: clip_reward::ClipReward,
);
