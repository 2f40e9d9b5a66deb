//! MXFP4, in which gpt-oss's experts are published: blocks of 32 four-bit floats that share a power of two. Every
//! such value is also a bfloat16, so they are widened as they are loaded, and nothing is lost.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

pub const BLOCK: usize = 32;
const VALUES: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// A flat tensor. A byte of `blocks` has its first value in its low half, and one of `scales` is an exponent plus 127.
pub fn widen(blocks: &[u8], scales: &[u8]) -> Result<Tensor> {
    let mut bytes = Vec::with_capacity(4 * blocks.len());
    for (block, &scale) in blocks.chunks(BLOCK / 2).zip(scales) {
        let factor = 2f64.powi(i32::from(scale) - 127) as f32;
        let table = VALUES.map(|value| (((value * factor).to_bits() >> 16) as u16).to_le_bytes());
        bytes.extend(block.iter().flat_map(|&byte| [byte & 15, byte >> 4]).flat_map(|code| table[usize::from(code)]));
    }
    Ok(Tensor::from_raw_buffer(&bytes, DType::BF16, &[bytes.len() / 2], &Device::Cpu)?)
}
