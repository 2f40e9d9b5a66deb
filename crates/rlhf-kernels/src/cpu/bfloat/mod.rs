//! Products and attention in bfloat16, with sums in float32, on instructions that multiply pairs of terms at once.
//!
//! Both operands are first laid out in [blocks](block). One [`Unit`](unit::Unit) multiplies them, and adds the terms in
//! their order. So a result depends neither on the rows beside it nor on which operand is on the left.

#[cfg(target_arch = "x86_64")]
mod amx;
pub mod attention;
pub mod attention_backward;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod block;
pub mod gemm;
mod results;
mod software;
mod unit;
mod upcoming;
mod weights;

pub use unit::Unit;
