//! Multiplies blocks on Intel's AMX tile registers. It uses assembly, because stable Rust has no AMX intrinsics.
//!
//! Tiles 0 to 3 hold the quadrants of the result, tiles 4 and 5 the halves of a left block, and tiles 6 and 7 the
//! halves of a right block. The compiler never uses tile registers, so they keep their values between `asm!` blocks.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use super::block::{Accumulators, Block, HALF, Line};
use super::prefetch::Prefetcher;

/// Whether the CPU has AMX for bfloat16, and the operating system lets this process use it.
pub fn is_usable() -> bool {
    const TILES_AND_BF16: u32 = 1 << 24 | 1 << 22;
    static USABLE: LazyLock<bool> =
        LazyLock::new(|| __cpuid_count(7, 0).edx & TILES_AND_BF16 == TILES_AND_BF16 && is_permitted());
    *USABLE
}

/// Asks for permission to use the tile registers. Linux saves them only for a process that has asked, and kills any
/// other that touches them.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_PRCTL: i64 = 158;
    const ARCH_REQ_XCOMP_PERM: u64 = 0x1023;
    const XFEATURE_XTILEDATA: u64 = 18;
    let result: i64;
    // SAFETY: this request reads and writes no memory, and `syscall` changes only the registers named.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") ARCH_PRCTL => result, in("rdi") ARCH_REQ_XCOMP_PERM, in("rsi") XFEATURE_XTILEDATA,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result == 0
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

/// Configures each of this thread's tiles as [`HALF`] lines.
///
/// # Safety
/// [`is_usable`] must be true.
pub unsafe fn configure() {
    const PALETTE: u8 = 1;
    let mut config = [0_u8; 64];
    config[0] = PALETTE;
    for tile in 0..8 {
        config[16 + 2 * tile] = size_of::<Line>() as u8; // The bytes in a row.
        config[48 + tile] = HALF as u8; // The number of rows.
    }
    // SAFETY: the caller guarantees AMX, and the instruction reads these 64 bytes.
    unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(readonly, nostack, preserves_flags)) };
}

/// Releases the tiles, so that the operating system need not save them at each context switch.
///
/// # Safety
/// [`is_usable`] must be true.
pub unsafe fn release() {
    // SAFETY: the caller guarantees AMX.
    unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
}

/// One strip of the left operand. It may be packed by rows or not packed at all, because AMX loads tiles with any
/// stride.
#[derive(Clone, Copy)]
pub struct Left {
    pub start: *const u8,
    pub row_bytes: usize,
    /// The distance from one block of terms to the next.
    pub block_bytes: usize,
}

/// Computes `sums = left × right`.
///
/// # Safety
/// This thread's tiles must be [configured](configure). `left` must have a whole block for each block of `right`, and
/// `sums` must be large enough for a whole tile.
pub unsafe fn multiply(left: Left, right: &[Block], sums: Accumulators, prefetcher: &mut Prefetcher) {
    // SAFETY: the requirements are the same as this function's.
    unsafe {
        match [sums.is_tall(), sums.is_wide()] {
            [true, true] => multiply_quadrants::<true, true>(left, right, sums, prefetcher),
            [true, false] => multiply_quadrants::<true, false>(left, right, sums, prefetcher),
            [false, true] => multiply_quadrants::<false, true>(left, right, sums, prefetcher),
            [false, false] => multiply_quadrants::<false, false>(left, right, sums, prefetcher),
        }
    }
}

/// Computes the top left quadrant of the result, the bottom half too if `TALL`, and the right half too if `WIDE`.
///
/// # Safety
/// The requirements are those of [`multiply`].
#[inline(always)]
unsafe fn multiply_quadrants<const TALL: bool, const WIDE: bool>(
    left: Left,
    right: &[Block],
    sums: Accumulators,
    prefetcher: &mut Prefetcher,
) {
    let start = sums.data.as_mut_ptr();
    let stride = sums.stride * size_of::<f32>();
    let line = size_of::<Line>();
    let corner = |tile: usize| start.wrapping_add(tile / 2 * HALF * sums.stride + tile % 2 * HALF);
    macro_rules! each_quadrant {
        ($step:ident) => {
            $step!(0, true);
            $step!(1, WIDE);
            $step!(2, TALL);
            $step!(3, TALL && WIDE);
        };
    }
    macro_rules! load {
        ($instruction:literal, $tile:literal, $from:expr, $stride:expr) => {
            asm!(
                concat!($instruction, " tmm", $tile, ", [{} + {}]"),
                in(reg) $from, in(reg) $stride,
                options(readonly, nostack, preserves_flags),
            )
        };
    }
    macro_rules! on_tiles {
        ($($text:literal),*) => { asm!(concat!($($text),*), options(nomem, nostack, preserves_flags)) };
    }
    macro_rules! begin {
        ($tile:literal, $is_wanted:expr) => {
            if $is_wanted && sums.resume {
                load!("tileloadd", $tile, corner($tile), stride);
            } else if $is_wanted {
                on_tiles!("tilezero tmm", $tile);
            }
        };
    }
    macro_rules! store {
        ($tile:literal, $is_wanted:expr) => {
            if $is_wanted {
                asm!(
                    concat!("tilestored [{} + {}], tmm", $tile),
                    in(reg) corner($tile), in(reg) stride,
                    options(nostack, preserves_flags),
                );
            }
        };
    }

    // SAFETY: each tile is half of a block or a quadrant of the sums, all of which the caller guarantees.
    unsafe {
        each_quadrant!(begin);
        for (index, right) in right.iter().enumerate() {
            let block = left.start.add(index * left.block_bytes);
            // Each right block is used once, so the hint `t1` keeps it from evicting the left blocks from L1.
            load!("tileloadd", 4, block, left.row_bytes);
            load!("tileloaddt1", 6, right.as_ptr(), line);
            on_tiles!("tdpbf16ps tmm0, tmm4, tmm6");
            if WIDE {
                load!("tileloaddt1", 7, right[HALF..].as_ptr(), line);
                on_tiles!("tdpbf16ps tmm1, tmm4, tmm7");
            }
            if TALL {
                load!("tileloadd", 5, block.add(HALF * left.row_bytes), left.row_bytes);
                on_tiles!("tdpbf16ps tmm2, tmm5, tmm6");
            }
            if TALL && WIDE {
                on_tiles!("tdpbf16ps tmm3, tmm5, tmm7");
            }
            prefetcher.step();
        }
        each_quadrant!(store);
    }
}
