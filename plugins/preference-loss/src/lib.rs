//! rlhf's preference losses.
//!
//! This crate has no Rust API. Select its plugins by name, or load its shared library.
//!
//! In the formulas, a response's *log-ratio* is `log p - log p_ref`, summed over its tokens. The *gap* `h` is the
//! chosen response's log-ratio minus the rejected response's. `m` is the same gap after each log-ratio has been divided
//! by its response's length.

mod bradley_terry;
mod dpo;
mod hinge;
mod ipo;
mod orpo;
mod robust;
mod shared;
mod sigmoid_norm;
mod simpo;

rlhf_core::export_plugins!(
    preference_loss: dpo::Dpo,
    preference_loss: ipo::Ipo,
    preference_loss: hinge::Hinge,
    preference_loss: robust::Robust,
    preference_loss: sigmoid_norm::SigmoidNorm,
    preference_loss: simpo::Simpo,
    preference_loss: orpo::Orpo,
    preference_loss: bradley_terry::BradleyTerry,
);
