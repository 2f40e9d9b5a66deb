//! Sharing a product's work among threads.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rayon::prelude::*;

/// Multiplications below which a product stays on one thread.
const SMALL: usize = 1 << 16;

pub fn threads_for(multiplications: usize) -> usize {
    rayon::current_num_threads().min(multiplications.div_ceil(SMALL))
}

/// Part `index` of `count` nearly equal parts of `0..total`, cut at multiples of `unit`.
pub fn part(index: usize, count: usize, total: usize, unit: usize) -> Range<usize> {
    let cut = |index: usize| (total.div_ceil(unit) * index / count * unit).min(total);
    cut(index)..cut(index + 1)
}

/// Starts the tasks in their order, so that small ones at the end even out the threads' work.
pub fn for_tasks(count: usize, task: impl Fn(usize) + Send + Sync) {
    let next = AtomicUsize::new(0);
    let work = |_| std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&at| at < count).for_each(&task);
    match count.min(rayon::current_num_threads()) {
        1 => work(0),
        threads => (0..threads).into_par_iter().with_max_len(1).for_each(work),
    }
}
