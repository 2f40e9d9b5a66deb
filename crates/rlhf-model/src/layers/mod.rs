//! The layers, each with its forward and backward pass. They know nothing of model families.

pub mod block;
pub mod flops;
pub mod linear;
