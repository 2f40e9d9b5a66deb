//! rlhf's parallelism strategies.
//!
//! This crate has no Rust API. Select its plugins by name, or load its shared library.

mod ddp;
mod expert_parallel;
mod fsdp;
mod shared;
mod tensor_parallel;
mod ulysses;

rlhf_core::export_plugins!(
    parallel: ddp::Ddp,
    parallel: fsdp::Fsdp,
    parallel: ulysses::Ulysses,
    parallel: tensor_parallel::TensorParallel,
    parallel: expert_parallel::ExpertParallel
);
