//! Where a product goes.

use std::ops::Range;

use half::bf16;

use super::element::{Precision, convert};
use super::memory::Shared;
use super::simd::prefetch;

/// Row-major, with `a`'s rows and `b`'s columns.
#[derive(Clone, Copy)]
pub struct Target<T = f32> {
    pub start: Shared<T>,
    pub width: usize,
    /// 1 unless it is added.
    pub scale: f32,
    pub add: bool,
}

impl<T> Target<T> {
    /// The same from this row and column on.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        Self { start: Shared(self.start.at(row * self.width + column)), ..self }
    }
}

/// The float32 tile adds to float32. A result in bfloat16 is summed in a task's own room, and rounded once.
#[derive(Clone, Copy)]
pub enum Destination {
    Wide(Target),
    Narrow(Target<bf16>),
}

impl Destination {
    pub fn rows_from(self, row: usize) -> Self {
        match self {
            Self::Wide(c) => Self::Wide(c.at(row, 0)),
            Self::Narrow(c) => Self::Narrow(c.at(row, 0)),
        }
    }

    /// The floats of room that so many results take.
    pub fn room(self, results: usize) -> usize {
        if let Self::Narrow(_) = self { results } else { 0 }
    }

    /// Where to add up these rows and columns, from their corner on. `resumes` says that some terms are there already.
    ///
    /// # Safety
    /// They exist, and are this task's alone.
    #[inline(always)]
    pub unsafe fn open(self, [rows, columns]: &[Range<usize>; 2], room: &mut [f32], resumes: bool) -> Target {
        let c = match self {
            Self::Wide(c) => return Target { add: c.add || resumes, ..c.at(rows.start, columns.start) },
            Self::Narrow(c) => c,
        };
        let width = columns.len();
        let room = &mut room[..rows.len() * columns.len()];
        for (row, sums) in rows.clone().zip(room.chunks_exact_mut(width)) {
            let start = c.at(row, columns.start).start;
            if c.add && !resumes {
                // SAFETY: the caller's promise; what is added to has been written.
                convert(unsafe { std::slice::from_raw_parts(start.0, width) }, sums);
            } else {
                (0..width).step_by(32).for_each(|column| prefetch(start.at(column)));
            }
        }
        Target { start: Shared(room.as_mut_ptr()), width, scale: c.scale, add: c.add || resumes }
    }

    /// After the last terms.
    ///
    /// # Safety
    /// As for [`open`](Self::open).
    #[inline(always)]
    pub unsafe fn close(self, [rows, columns]: &[Range<usize>; 2], room: &[f32]) {
        let Self::Narrow(c) = self else { return };
        for (row, sums) in rows.clone().zip(room.chunks_exact(columns.len())) {
            let start = c.at(row, columns.start).start;
            for (column, &sum) in sums.iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { start.at(column).write(bf16::round(sum)) };
            }
        }
    }
}
