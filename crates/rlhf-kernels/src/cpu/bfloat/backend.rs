//! Selects the instructions that multiply bfloat16 blocks: AMX, AVX512-BF16, or a model of them in software.

use std::marker::PhantomData;

use half::bf16;

use super::block::{Accumulators, Block, HALF, Line, SIDE};
use super::prefetch::Prefetcher;
use super::software;
#[cfg(target_arch = "x86_64")]
use super::{amx, avx512};
use crate::cpu::tile::Matrix;

/// A bfloat16 backend that this CPU supports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bf16Backend(InstructionSet);

#[derive(Clone, Copy, Debug, PartialEq)]
enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Amx,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    Software,
}

impl Bf16Backend {
    /// Returns every backend that this CPU supports, fastest first.
    pub fn all() -> Vec<Self> {
        let mut backends = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if avx512::is_present() {
            if amx::is_usable() {
                backends.push(Self(InstructionSet::Amx));
            }
            backends.push(Self(InstructionSet::Avx512));
        }
        backends.push(Self(InstructionSet::Software));
        backends
    }

    /// Whether this backend is faster than the float32 GEMM.
    pub fn beats_float32(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Amx => true,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => avx512::beats_float32(),
            InstructionSet::Software => false,
        }
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Amx => "AMX",
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => "AVX512-BF16",
            InstructionSet::Software => "software",
        }
    }

    /// The bytes of packed blocks that a task keeps in cache. This is over half of the L2 cache of the CPUs that have
    /// this backend.
    pub(super) fn cached_bytes(self) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Amx => 1200 << 10,
            _ => 600 << 10,
        }
    }

    fn loads_with_strides(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Amx => true,
            _ => false,
        }
    }

    /// Prepares this thread to multiply. A thread may have only one [`Multiplier`] at a time, so a task must not call
    /// rayon while it holds one.
    pub(super) fn start(self) -> Multiplier {
        #[cfg(target_arch = "x86_64")]
        if self.0 == InstructionSet::Amx {
            // SAFETY: `all` returns this backend only if AMX is usable.
            unsafe { amx::configure() };
        }
        Multiplier { backend: self, not_send: PhantomData }
    }

    /// Rounds 32 floats to bfloat16, two to a word.
    #[inline(always)]
    pub(super) fn round(self, values: &[f32; SIDE]) -> Line {
        match self.0 {
            InstructionSet::Software => software::round(values),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `all` returns the other two backends only if the CPU has AVX512-BF16.
            _ => unsafe { avx512::round(values) },
        }
    }

    /// Transposes a 16 by 16 matrix of words in place. Its rows are `lines[0]`, `lines[step]`, `lines[2 × step]` and so
    /// on.
    #[inline(always)]
    pub(super) fn transpose(self, lines: &mut [Line], step: usize) {
        match self.0 {
            InstructionSet::Software => software::transpose(lines, step),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `all` returns the other two backends only if the CPU has AVX512-BF16.
            _ => unsafe { avx512::transpose(lines, step) },
        }
    }

    /// Converts blocks from the layout by rows to the layout by terms, or back. `rows` is the operand's number of rows.
    #[inline(always)]
    pub(super) fn transpose_blocks(self, blocks: &mut [Block], rows: usize) {
        for block in blocks {
            self.transpose(block, 1);
            if rows > HALF {
                self.transpose(&mut block[HALF..], 1);
            }
        }
    }
}

/// A backend that has been set up on this thread.
pub struct Multiplier {
    pub backend: Bf16Backend,
    not_send: PhantomData<*const ()>,
}

impl Multiplier {
    /// Computes `sums = left × right`, where `left` is packed by rows and `right` by terms.
    #[inline(always)]
    pub fn multiply(&self, left: &[Block], right: &[Block], sums: Accumulators, prefetcher: &mut Prefetcher) {
        assert!(left.len() == right.len() && sums.is_large_enough());
        match self.backend.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `start` configured this thread's tiles, and the assertion covers the sums.
            InstructionSet::Amx => unsafe {
                let row_bytes = size_of::<Line>();
                let block_bytes = size_of::<Block>();
                amx::multiply(
                    amx::Left { start: left.as_ptr().cast(), row_bytes, block_bytes },
                    right,
                    sums,
                    prefetcher,
                );
            },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `all` returns this backend only if the CPU has AVX512-BF16.
            InstructionSet::Avx512 => unsafe { avx512::multiply(left, right, sums, prefetcher) },
            InstructionSet::Software => software::multiply(left, right, sums, prefetcher),
        }
    }

    /// Whether this backend can multiply `strip` (`[rows, terms]`) without packing it, and just as fast.
    #[inline(always)]
    pub fn reads_in_place(&self, strip: Matrix<bf16>) -> bool {
        let is_whole = strip.rows == SIDE && strip.columns.is_multiple_of(SIDE) && strip.column_stride == 1;
        let is_aligned =
            (strip.data.as_ptr().addr() | (strip.row_stride * size_of::<bf16>())).is_multiple_of(size_of::<Line>());
        self.backend.loads_with_strides() && is_whole && is_aligned
    }

    /// Like [`multiply`](Self::multiply), for an unpacked strip that [`reads_in_place`](Self::reads_in_place) accepts.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub fn multiply_in_place(
        &self,
        left: Matrix<bf16>,
        right: &[Block],
        sums: Accumulators,
        prefetcher: &mut Prefetcher,
    ) {
        assert!(self.reads_in_place(left) && left.columns == right.len() * SIDE && sums.is_large_enough());
        assert!(left.data.len() >= (SIDE - 1) * left.row_stride + left.columns);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the backend is AMX, `start` configured this thread's tiles, and the assertions cover all memory.
        unsafe {
            let row_bytes = left.row_stride * size_of::<bf16>();
            let block_bytes = size_of::<Line>();
            amx::multiply(
                amx::Left { start: left.data.as_ptr().cast(), row_bytes, block_bytes },
                right,
                sums,
                prefetcher,
            );
        }
    }
}

impl Drop for Multiplier {
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        if self.backend.0 == InstructionSet::Amx {
            // SAFETY: `all` returns this backend only if AMX is usable.
            unsafe { amx::release() };
        }
    }
}
