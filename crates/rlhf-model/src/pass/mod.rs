//! Forward and backward passes: over a packed batch for scoring, training and prefill, and over one token of each
//! sequence for decoding.

pub mod buffers;
pub mod cached;
pub mod decode;
pub mod distill;
pub mod head;
pub mod micro_batch;
pub mod outputs;
pub mod pack;
pub mod packed;
pub mod routes;
pub mod slice;
pub mod tape;
