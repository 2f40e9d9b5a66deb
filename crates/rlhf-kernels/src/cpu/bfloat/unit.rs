//! Which instructions multiply the blocks.

use std::marker::PhantomData;

use half::bf16;

use super::block::{Block, HALF, Line, SIDE, Sums};
use super::software;
use super::upcoming::Upcoming;
#[cfg(target_arch = "x86_64")]
use super::{amx, avx512};
use crate::cpu::tile::Matrix;

/// One that this machine can run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unit(Kind);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Amx,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    Software,
}

impl Unit {
    pub fn all() -> Vec<Self> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            (Kind::Amx, avx512::is_present() && amx::is_usable()),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512, avx512::is_present()),
            (Kind::Software, true),
        ];
        kinds.into_iter().filter_map(|(kind, is_present)| is_present.then_some(Self(kind))).collect()
    }

    pub fn beats_float32(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Amx => true,
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => avx512::beats_float32(),
            Kind::Software => false,
        }
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Amx => "AMX",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => "AVX512-BF16",
            Kind::Software => "software",
        }
    }

    /// The bytes of blocks that a task keeps at hand: over half of the L2 cache of the processors that have this unit.
    pub(super) fn cached_bytes(self) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Amx => 1200 << 10,
            _ => 600 << 10,
        }
    }

    fn loads_with_strides(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Amx => true,
            _ => false,
        }
    }

    /// A thread may have one at a time, so a task must not call rayon while it does.
    pub(super) fn start(self) -> Multiplier {
        #[cfg(target_arch = "x86_64")]
        if self.0 == Kind::Amx {
            // SAFETY: `all` found AMX usable.
            unsafe { amx::configure() };
        }
        Multiplier { unit: self, this_thread: PhantomData }
    }

    /// To bfloat16, two to a word.
    #[inline(always)]
    pub(super) fn round(self, values: &[f32; SIDE]) -> Line {
        match self.0 {
            Kind::Software => software::round(values),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `all` found AVX512-BF16 for both other kinds.
            _ => unsafe { avx512::round(values) },
        }
    }

    /// Transposes in place the square of words whose rows are every `step`th of `lines`.
    #[inline(always)]
    pub(super) fn transpose(self, lines: &mut [Line], step: usize) {
        match self.0 {
            Kind::Software => software::transpose(lines, step),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as in `round`.
            _ => unsafe { avx512::transpose(lines, step) },
        }
    }

    /// Turns the blocks of an operand of so many `rows` from by rows to by terms, or back.
    #[inline(always)]
    pub(super) fn flip(self, blocks: &mut [Block], rows: usize) {
        for block in blocks {
            self.transpose(block, 1);
            if rows > HALF {
                self.transpose(&mut block[HALF..], 1);
            }
        }
    }
}

/// A unit that is ready on this thread.
pub struct Multiplier {
    pub unit: Unit,
    this_thread: PhantomData<*const ()>,
}

impl Multiplier {
    /// `sums = left × right`, of blocks by rows and blocks by terms.
    #[inline(always)]
    pub fn multiply(&self, left: &[Block], right: &[Block], sums: Sums, upcoming: &mut Upcoming) {
        assert!(left.len() == right.len() && sums.have_room());
        match self.unit.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `start` configured this thread's tiles, and the assertion covers the sums.
            Kind::Amx => unsafe {
                let row_bytes = size_of::<Line>();
                let block_bytes = size_of::<Block>();
                amx::multiply(amx::Left { start: left.as_ptr().cast(), row_bytes, block_bytes }, right, sums, upcoming);
            },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `all` found the instructions.
            Kind::Avx512 => unsafe { avx512::multiply(left, right, sums, upcoming) },
            Kind::Software => software::multiply(left, right, sums, upcoming),
        }
    }

    /// Whether it can multiply `strip [rows, terms]` where that lies, and as fast as if it were laid out.
    #[inline(always)]
    pub fn reads_in_place(&self, strip: Matrix<bf16>) -> bool {
        let is_whole = strip.rows == SIDE && strip.columns.is_multiple_of(SIDE) && strip.column_stride == 1;
        let is_aligned =
            (strip.data.as_ptr().addr() | (strip.row_stride * size_of::<bf16>())).is_multiple_of(size_of::<Line>());
        self.unit.loads_with_strides() && is_whole && is_aligned
    }

    /// As [`multiply`](Self::multiply), for a strip that it [reads in place](Self::reads_in_place).
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub fn multiply_in_place(&self, left: Matrix<bf16>, right: &[Block], sums: Sums, upcoming: &mut Upcoming) {
        assert!(self.reads_in_place(left) && left.columns == right.len() * SIDE && sums.have_room());
        assert!(left.data.len() >= (SIDE - 1) * left.row_stride + left.columns);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the unit is AMX, `start` configured this thread's tiles, and the assertions cover all memory.
        unsafe {
            let row_bytes = left.row_stride * size_of::<bf16>();
            let block_bytes = size_of::<Line>();
            amx::multiply(
                amx::Left { start: left.data.as_ptr().cast(), row_bytes, block_bytes },
                right,
                sums,
                upcoming,
            );
        }
    }
}

impl Drop for Multiplier {
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        if self.unit.0 == Kind::Amx {
            // SAFETY: as in `start`.
            unsafe { amx::release() };
        }
    }
}
