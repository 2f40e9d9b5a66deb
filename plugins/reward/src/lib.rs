//! rlhf's rule-based rewards.
//!
//! This crate has no Rust API. Select its plugins by name, or load its shared library.

mod exact_match;
mod gsm8k;
mod last_number;
mod math;
mod math_dapo;
mod number;
mod pattern;
mod text;

rlhf_core::export_plugins!(
    reward: gsm8k::Gsm8k,
    reward: last_number::LastNumber,
    reward: exact_match::ExactMatch,
    reward: pattern::Pattern,
    reward: math::Math,
    reward: math_dapo::MathDapo,
);
