//! rlhf's policy losses, under verl's names.
//!
//! This crate has no Rust API. Select its plugins by name, or load its shared library.
//!
//! The formulas use this notation:
//! - `A` is a token's advantage.
//! - `d = log_prob - old_log_prob` is its log-ratio.
//! - `r = exp(clamp(d, ±20))` is its probability ratio.
//! - `clip` clamps a ratio to `[1 - clip_ratio_low, 1 + clip_ratio_high]`.

mod cispo;
mod clip_cov;
mod dppo;
mod dro;
mod geo_mean;
mod gpg;
mod gspo;
mod kl_cov;
mod sapo;
mod token;
mod vanilla;

rlhf_core::export_plugins!(
    policy_loss: vanilla::Vanilla,
    policy_loss: gspo::Gspo,
    policy_loss: cispo::Cispo,
    policy_loss: gpg::Gpg,
    policy_loss: sapo::Sapo,
    policy_loss: geo_mean::GeoMean,
    policy_loss: dppo::Dppo<false>,
    policy_loss: dppo::Dppo<true>,
    policy_loss: kl_cov::KlCov,
    policy_loss: clip_cov::ClipCov,
    policy_loss: dro::Dro,
);
