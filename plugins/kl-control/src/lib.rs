//! rlhf's controllers of the KL coefficient.
//!
//! This crate has no Rust API. Select its plugins by name, or load its shared library.

mod adaptive_kl;
mod fixed_kl;
mod scheduled_kl;

rlhf_core::export_plugins!(
    kl_control: fixed_kl::FixedKl,
    kl_control: adaptive_kl::AdaptiveKl,
    kl_control: scheduled_kl::ScheduledKl,
);
