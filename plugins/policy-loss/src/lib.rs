//! rlhf's policy losses, under verl's names. Internal: use them by name, or load the library.

mod vanilla;

rlhf_core::export_plugins!(policy_loss: vanilla::Vanilla);
