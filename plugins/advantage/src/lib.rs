//! rlhf's advantage estimators, under verl's names.
//!
//! This crate has no Rust API. Select its plugins by name, or load its shared library.
//!
//! In the formulas, `R` is the sum of a sequence's rewards, and a *group* is the responses to one prompt. To *whiten*
//! values is to normalise them to mean 0 and variance 1 over the unmasked tokens of the whole batch.

mod gae;
mod gdpo;
mod gpg;
mod grpo;
mod grpo_passk;
mod opo;
mod optimal_token_baseline;
mod reinforce_plus_plus;
mod reinforce_plus_plus_baseline;
mod remax;
mod rloo;
mod stats;

rlhf_core::export_plugins!(
    advantage: gae::Gae,
    advantage: grpo::Grpo,
    advantage: rloo::Rloo<false>,
    advantage: rloo::Rloo<true>,
    advantage: reinforce_plus_plus::ReinforcePlusPlus,
    advantage: reinforce_plus_plus_baseline::ReinforcePlusPlusBaseline,
    advantage: remax::Remax,
    advantage: opo::Opo,
    advantage: gpg::Gpg,
    advantage: grpo_passk::GrpoPassK,
    advantage: gdpo::Gdpo,
    advantage: optimal_token_baseline::OptimalTokenBaseline<false>,
    advantage: optimal_token_baseline::OptimalTokenBaseline<true>,
);
