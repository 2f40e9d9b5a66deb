//! rlhf's policy losses, under verl's names. Internal: use them by name, or load the library.
//!
//! Throughout, `A` is a token's advantage, `d = log_prob - old_log_prob`, `r = exp(clamp(d, ±20))`, and `clip` bounds a
//! ratio to `[1 - clip_ratio_low, 1 + clip_ratio_high]`.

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
