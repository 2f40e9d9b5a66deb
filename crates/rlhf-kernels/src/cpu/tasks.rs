//! Splits the work of a GEMM among threads.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rayon::prelude::*;

/// A GEMM gets at most one thread for this many multiplications, so a small one stays on one thread.
const MULTIPLICATIONS_PER_THREAD: usize = 1 << 16;

/// The number of threads that are worth using for a GEMM of this size.
pub fn threads_for(multiplications: usize) -> usize {
    rayon::current_num_threads().min(multiplications.div_ceil(MULTIPLICATIONS_PER_THREAD))
}

/// Splits `0..total` into `count` nearly equal ranges, at multiples of `alignment`, and returns range `index`.
pub fn split_range(index: usize, count: usize, total: usize, alignment: usize) -> Range<usize> {
    let cut = |index: usize| (total.div_ceil(alignment) * index / count * alignment).min(total);
    cut(index)..cut(index + 1)
}

/// Splits `rows` into ranges of `size`. The last one may be shorter.
pub fn chunk_ranges(rows: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    rows.clone().step_by(size).map(move |start| start..rows.end.min(start + size))
}

/// Runs `task(0)` to `task(count - 1)` in parallel. Tasks start in order, so small tasks at the end balance the
/// threads' load.
pub fn run_tasks(count: usize, task: impl Fn(usize) + Send + Sync) {
    let next = AtomicUsize::new(0);
    let work = |_| std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&at| at < count).for_each(&task);
    match count.min(rayon::current_num_threads()) {
        1 => work(0),
        threads => (0..threads).into_par_iter().with_max_len(1).for_each(work),
    }
}
