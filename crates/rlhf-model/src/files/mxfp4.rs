//! MXFP4, the format in which gpt-oss's experts are published: blocks of 32 four-bit floats that share a power-of-two
//! scale. Every such value is exactly representable in bfloat16, so loading converts them without loss.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

pub const BLOCK: usize = 32;
const VALUES: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// Converts to a flat bfloat16 tensor. Each byte of `blocks` holds two values, the first in its low four bits. Each
/// byte of `scales` is a block's exponent plus 127.
pub fn dequantize(blocks: &[u8], scales: &[u8]) -> Result<Tensor> {
    let mut bytes = Vec::with_capacity(4 * blocks.len());
    for (block, &scale) in blocks.chunks(BLOCK / 2).zip(scales) {
        let factor = 2f64.powi(i32::from(scale) - 127) as f32;
        let table = VALUES.map(|value| (((value * factor).to_bits() >> 16) as u16).to_le_bytes());
        bytes.extend(block.iter().flat_map(|&byte| [byte & 15, byte >> 4]).flat_map(|code| table[usize::from(code)]));
    }
    Ok(Tensor::from_raw_buffer(&bytes, DType::BF16, &[bytes.len() / 2], &Device::Cpu)?)
}
