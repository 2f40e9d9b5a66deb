//! The layers, each with its forward and backward pass. They know nothing of model families.

pub mod attention;
pub mod block;
pub mod decoder;
pub mod embedding;
pub mod layout;
pub mod linear;
pub mod mlp;
pub mod norm;
pub mod runtime;
pub mod ulysses;
