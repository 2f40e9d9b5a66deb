//! rlhf's preference losses. Internal: use them by name, or load the library.
//!
//! In the formulas, `h` is the chosen response's `log p - log p_ref` less the rejected one's, each summed over its
//! tokens; `m` is the same with each response's mean.

mod bradley_terry;
mod dpo;
mod gap;
mod hinge;
mod ipo;
mod orpo;
mod robust;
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
