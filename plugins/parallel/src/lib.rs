//! rlhf's parallelism strategies. Internal: use them by name, or load the library.

mod ddp;
mod expert_parallel;
mod fsdp;
mod tensor_parallel;
mod ulysses;

use rlhf_core::{Param, Params, Result};

rlhf_core::export_plugins!(
    parallel: ddp::Ddp,
    parallel: fsdp::Fsdp,
    parallel: ulysses::Ulysses,
    parallel: tensor_parallel::TensorParallel,
    parallel: expert_parallel::ExpertParallel
);

const REDUCE_DTYPE: Param =
    Param::new("reduce_dtype", "float32", "what gradients travel in: float32, or bfloat16 for half the bytes");

fn reduces_in_bfloat16(params: &Params) -> Result<bool> {
    match &*params.get::<String>("reduce_dtype")? {
        "float32" | "fp32" => Ok(false),
        "bfloat16" | "bf16" => Ok(true),
        other => Err(format!("`reduce_dtype` must be float32 or bfloat16, not {other}").into()),
    }
}

fn group_size(params: &Params) -> Result<usize> {
    Ok(params.number("size", "a whole number, 1 or more", |size| size >= 1.0 && size.fract() == 0.0)? as usize)
}
