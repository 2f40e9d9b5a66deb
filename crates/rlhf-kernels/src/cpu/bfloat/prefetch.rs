//! Software prefetching. A few cache lines are requested at each step of other work, because a burst would stall that
//! work.

use crate::cpu::simd::prefetch;

const CACHE_LINE: usize = 64;

/// Prefetches the memory that will be read and written next.
#[derive(Default)]
pub struct Prefetcher {
    pub read: PrefetchRegion,
    pub write: PrefetchRegion,
}

impl Prefetcher {
    pub fn read_only(read: PrefetchRegion) -> Self {
        Self { read, write: PrefetchRegion::default() }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        self.read.step();
        self.write.step();
    }
}

/// The part of a strided matrix that is still to be prefetched. It holds plain addresses, because the memory need not
/// exist.
#[derive(Default)]
pub struct PrefetchRegion {
    next: usize,
    row_end: usize,
    row_bytes: usize,
    stride: usize,
    lines_left: usize,
    lines_per_step: usize,
}

impl PrefetchRegion {
    /// Prefetches `rows` rows of `columns` elements, `stride` elements apart, over `steps` steps.
    pub fn new<T>(start: *const T, rows: usize, columns: usize, stride: usize, steps: usize) -> Self {
        let next = start.addr();
        let row_bytes = (next % CACHE_LINE + columns * size_of::<T>()).next_multiple_of(CACHE_LINE);
        let lines_left = rows * row_bytes / CACHE_LINE;
        let stride = stride * size_of::<T>();
        Self {
            next,
            row_end: next + row_bytes,
            row_bytes,
            stride,
            lines_left,
            lines_per_step: lines_left.div_ceil(steps),
        }
    }

    #[inline(always)]
    fn step(&mut self) {
        if self.lines_left == 0 {
            return;
        }
        let lines = self.lines_left.min(self.lines_per_step);
        let mut next = self.next;
        let mut row_end = self.row_end;
        for _ in 0..lines {
            prefetch(std::ptr::without_provenance::<u8>(next));
            next += CACHE_LINE;
            if next == row_end {
                row_end += self.stride;
                next = row_end - self.row_bytes;
            }
        }
        self.next = next;
        self.row_end = row_end;
        self.lines_left -= lines;
    }
}
