//! rlhf's KL estimators, under verl's names.
//!
//! This crate has no Rust API. Select its plugins by name, or load its shared library.

mod abs;
mod k1;
mod low_var_kl;
mod mse;
mod straight_through;

rlhf_core::export_plugins!(
    kl: k1::K1,
    kl: abs::Abs,
    kl: mse::Mse,
    kl: low_var_kl::LowVarKl,
    kl: straight_through::K1,
    kl: straight_through::Abs,
    kl: straight_through::Mse,
    kl: straight_through::LowVarKl,
);
