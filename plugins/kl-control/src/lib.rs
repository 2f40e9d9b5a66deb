//! rlhf's controllers of the KL coefficient. Internal: use them by name, or load the library.

mod adaptive_kl;
mod fixed_kl;
mod scheduled_kl;

rlhf_core::export_plugins!(
    kl_control: fixed_kl::FixedKl,
    kl_control: adaptive_kl::AdaptiveKl,
    kl_control: scheduled_kl::ScheduledKl,
);
