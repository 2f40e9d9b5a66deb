//! rlhf's KL estimators, under verl's names. Internal: use them by name, or load the library.

mod k1;
mod low_var_kl;

rlhf_core::export_plugins!(kl: k1::K1, kl: low_var_kl::LowVarKl);
