//! GEMM and attention on the CPU's bfloat16 dot-product instructions (AMX and AVX512-BF16), with float32 accumulation.
//!
//! Both operands are first packed into [blocks](block). A [`Bf16Backend`] multiplies them, and adds the terms in order.
//! So a result depends neither on the other rows nor on which operand is on the left.

#[cfg(target_arch = "x86_64")]
mod amx;
pub mod attention;
pub mod attention_backward;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod backend;
mod block;
mod epilogue;
pub mod gemm;
mod prefetch;
mod softmax;
mod software;

pub use backend::Bf16Backend;
