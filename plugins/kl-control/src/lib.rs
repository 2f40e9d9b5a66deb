//! rlhf's controllers of the KL coefficient. Internal: use them by name, or load the library.

mod fixed_kl;

rlhf_core::export_plugins!(kl_control: fixed_kl::FixedKl);
