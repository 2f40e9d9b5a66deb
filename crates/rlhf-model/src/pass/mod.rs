//! Passes through a model: over a pack, to score or train, and over one token of each sequence, to decode.

pub mod buffers;
pub mod cached;
pub mod decode;
pub mod distill;
pub mod head;
pub mod outputs;
pub mod pack;
pub mod packed;
pub mod routes;
pub mod slice;
pub mod tape;
