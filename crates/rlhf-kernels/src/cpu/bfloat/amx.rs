//! The blocks' product on Intel's tile registers. It is assembly, since stable Rust has no intrinsics for them.
//!
//! Tiles 0 to 3 are the quarters of the sums, 4 and 5 the halves of a left block, and 6 and 7 those of a right one.
//! The compiler never uses them, so they keep their values from one `asm!` to the next.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use super::block::{Block, HALF, Line, Sums};
use super::upcoming::Upcoming;

pub fn is_usable() -> bool {
    const TILES_AND_BF16: u32 = 1 << 24 | 1 << 22;
    static USABLE: LazyLock<bool> =
        LazyLock::new(|| __cpuid_count(7, 0).edx & TILES_AND_BF16 == TILES_AND_BF16 && is_permitted());
    *USABLE
}

/// Linux saves the tiles only for a process that has asked, and ends any other that touches them.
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

/// Makes each of this thread's tiles [`HALF`] lines high.
///
/// # Safety
/// AMX [is usable](is_usable).
pub unsafe fn configure() {
    const PALETTE: u8 = 1;
    let mut config = [0_u8; 64];
    config[0] = PALETTE;
    for tile in 0..8 {
        (config[16 + 2 * tile], config[48 + tile]) = (size_of::<Line>() as u8, HALF as u8);
    }
    // SAFETY: the caller's promise; it reads these 64 bytes.
    unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(readonly, nostack, preserves_flags)) };
}

/// Spares the system from saving the tiles whenever it switches threads.
///
/// # Safety
/// As for [`configure`].
pub unsafe fn release() {
    // SAFETY: the caller's promise.
    unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
}

/// A strip by rows, laid out or not: tiles are loaded with any stride.
#[derive(Clone, Copy)]
pub struct Left {
    pub start: *const u8,
    pub row_bytes: usize,
    /// From one block of terms to the next.
    pub block_bytes: usize,
}

/// # Safety
/// This thread's tiles are [configured](configure). `left` has a whole block for each of `right`, and `sums` has room
/// for all its rows and columns.
pub unsafe fn multiply(left: Left, right: &[Block], sums: Sums, upcoming: &mut Upcoming) {
    // SAFETY: the caller's promise.
    unsafe {
        match sums.are_wide() {
            [true, true] => quarters::<true, true>(left, right, sums, upcoming),
            [true, false] => quarters::<true, false>(left, right, sums, upcoming),
            [false, true] => quarters::<false, true>(left, right, sums, upcoming),
            [false, false] => quarters::<false, false>(left, right, sums, upcoming),
        }
    }
}

/// The first quarter of the sums, and those below it if `TALL` and beside it if `WIDE`.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn quarters<const TALL: bool, const WIDE: bool>(
    left: Left,
    right: &[Block],
    sums: Sums,
    upcoming: &mut Upcoming,
) {
    let start = sums.data.as_mut_ptr();
    let stride = sums.stride * size_of::<f32>();
    let line = size_of::<Line>();
    let corner = |tile: usize| start.wrapping_add(tile / 2 * HALF * sums.stride + tile % 2 * HALF);
    macro_rules! each_quarter {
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

    // SAFETY: each tile is half of a block, or a quarter of the sums, for which the caller has promised room.
    unsafe {
        each_quarter!(begin);
        for (index, right) in right.iter().enumerate() {
            let block = left.start.add(index * left.block_bytes);
            // The right blocks pass by once, and the hint keeps them from pushing the left ones out of L1.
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
            upcoming.step();
        }
        each_quarter!(store);
    }
}
