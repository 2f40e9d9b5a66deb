//! The element types of tensors, and conversions between them.

use candle_core::{CpuStorage, WithDType};
use half::{bf16, f16};
use pulp::Simd;

/// A type that weights can be stored in: float32, bfloat16 or float16.
pub trait Element: Copy + Send + Sync + 'static {
    /// Converts to float32, which is exact.
    fn widen(self) -> f32;

    /// Converts element `part` of each 32-bit word to float32.
    fn widen_lanes<S: Simd>(simd: S, words: S::u32s, part: usize) -> S::f32s;

    /// Returns the slice itself if it is already float32.
    fn as_floats(_: &[Self]) -> Option<&[f32]> {
        None
    }
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn widen_lanes<S: Simd>(simd: S, words: S::u32s, _: usize) -> S::f32s {
        simd.transmute_f32s_u32s(words)
    }

    fn as_floats(values: &[f32]) -> Option<&[f32]> {
        Some(values)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn widen_lanes<S: Simd>(simd: S, words: S::u32s, part: usize) -> S::f32s {
        simd.transmute_f32s_u32s(match part {
            0 => simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16)),
            _ => simd.and_u32s(words, simd.splat_u32s(0xffff_0000)),
        })
    }
}

impl Element for f16 {
    /// The conversion has no branches, so that it vectorises. Multiplying by 2¹¹² rebiases the exponent, and also
    /// handles subnormal numbers.
    #[inline(always)]
    fn widen(self) -> f32 {
        let sign = u32::from(self.to_bits() & 0x8000) << 16;
        let rest = u32::from(self.to_bits() & 0x7fff) << 13;
        let magnitude = (f32::from_bits(rest) * f32::from_bits((127 + 112) << 23)).to_bits();
        let not_finite = if rest >= 0x1f << 23 { 0xff << 23 } else { 0 };
        f32::from_bits(sign | magnitude | not_finite)
    }

    #[inline(always)]
    fn widen_lanes<S: Simd>(simd: S, mut words: S::u32s, part: usize) -> S::f32s {
        for word in bytemuck::cast_slice_mut::<_, u32>(std::slice::from_mut(&mut words)) {
            *word = Self::from_bits((*word >> (16 * part)) as u16).widen().to_bits();
        }
        simd.transmute_f32s_u32s(words)
    }
}

/// A type that activations can be stored in: float32 or bfloat16. Kernels compute in float32, and round once when they
/// store a result.
pub trait Precision: Element + WithDType {
    fn round(value: f32) -> Self;

    /// Returns the storage's elements, or `None` if they have another type.
    fn elements_mut(storage: &mut CpuStorage) -> Option<&mut [Self]>;
}

impl Precision for f32 {
    #[inline(always)]
    fn round(value: f32) -> Self {
        value
    }

    fn elements_mut(storage: &mut CpuStorage) -> Option<&mut [Self]> {
        if let CpuStorage::F32(all) = storage { Some(all) } else { None }
    }
}

impl Precision for bf16 {
    /// Rounds to nearest, with ties to even. The conversion has no branches, so that it vectorises.
    #[inline(always)]
    fn round(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = if value.is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
        Self::from_bits((rounded >> 16) as u16)
    }

    fn elements_mut(storage: &mut CpuStorage) -> Option<&mut [Self]> {
        if let CpuStorage::BF16(all) = storage { Some(all) } else { None }
    }
}

/// Converts `values` into `out`, and stops at the end of the shorter slice.
#[inline(always)]
pub fn convert<From: Element, To: Precision>(values: &[From], out: &mut [To]) {
    for (out, value) in out.iter_mut().zip(values) {
        *out = To::round(value.widen());
    }
}

/// Evaluates `$body` with `$data` bound to a tensor's storage, from its first element on, as a slice of its own
/// [`Element`] type.
macro_rules! with_elements {
    ($tensor:expr, |$data:ident| $body:expr) => {{
        use candle_core::{CpuStorage, Storage};
        let (storage, layout) = $tensor.storage_and_layout();
        let start = layout.start_offset();
        match &*storage {
            Storage::Cpu(CpuStorage::F32(all)) => {
                let $data = &all[start..];
                $body
            }
            Storage::Cpu(CpuStorage::BF16(all)) => {
                let $data = &all[start..];
                $body
            }
            Storage::Cpu(CpuStorage::F16(all)) => {
                let $data = &all[start..];
                $body
            }
            _ => candle_core::bail!("the CPU kernels cannot read {:?}", $tensor),
        }
    }};
}
pub(super) use with_elements;

/// Evaluates `$body` with `$T` as an alias of the [`Precision`] type that matches `$dtype`.
macro_rules! with_precision {
    ($dtype:expr, |$T:ident| $body:expr) => {
        match $dtype {
            candle_core::DType::F32 => {
                type $T = f32;
                $body
            }
            candle_core::DType::BF16 => {
                type $T = half::bf16;
                $body
            }
            other => candle_core::bail!("the CPU kernels cannot compute in {other:?}"),
        }
    };
}
pub(super) use with_precision;
