//! Fetching memory ahead of its use. A little is fetched at each step of other work, since a burst would stall that.

use crate::cpu::simd::prefetch;

const CACHE_LINE: usize = 64;

/// What is read next, and what is written.
#[derive(Default)]
pub struct Upcoming(pub [Region; 2]);

impl Upcoming {
    pub fn only(read: Region) -> Self {
        Self([read, Region::default()])
    }

    #[inline(always)]
    pub fn step(&mut self) {
        for region in &mut self.0 {
            region.step();
        }
    }
}

/// Equally spaced runs of bytes, by address, since they need not exist.
#[derive(Default)]
pub struct Region {
    next: usize,
    run_end: usize,
    run_bytes: usize,
    stride: usize,
    lines_left: usize,
    lines_a_step: usize,
}

impl Region {
    /// So many runs of so many elements, to be fetched over so many steps.
    pub fn new<T>(start: *const T, [runs, length, stride]: [usize; 3], steps: usize) -> Self {
        let line = CACHE_LINE;
        let next = start.addr();
        let run_bytes = (next % line + length * size_of::<T>()).next_multiple_of(line);
        let lines_left = runs * run_bytes / line;
        let stride = stride * size_of::<T>();
        Self {
            next,
            run_end: next + run_bytes,
            run_bytes,
            stride,
            lines_left,
            lines_a_step: lines_left.div_ceil(steps),
        }
    }

    #[inline(always)]
    fn step(&mut self) {
        if self.lines_left == 0 {
            return;
        }
        let lines = self.lines_left.min(self.lines_a_step);
        let mut next = self.next;
        let mut run_end = self.run_end;
        for _ in 0..lines {
            prefetch(std::ptr::without_provenance::<u8>(next));
            next += CACHE_LINE;
            if next == run_end {
                run_end += self.stride;
                next = run_end - self.run_bytes;
            }
        }
        (self.next, self.run_end, self.lines_left) = (next, run_end, self.lines_left - lines);
    }
}
