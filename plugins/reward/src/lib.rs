//! rlhf's rule-based rewards. Internal: use them by name, or load the library.

mod gsm8k;
mod last_number;
mod number;

rlhf_core::export_plugins!(reward: gsm8k::Gsm8k, reward: last_number::LastNumber);
