//! rlhf's parallelism strategies. Internal: use them by name, or load the library.

mod ddp;
mod fsdp;
mod ulysses;

rlhf_core::export_plugins!(parallel: ddp::Ddp, parallel: fsdp::Fsdp, parallel: ulysses::Ulysses);
