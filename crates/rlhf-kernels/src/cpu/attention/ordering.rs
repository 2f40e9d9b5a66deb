//! Makes the tasks of the backward pass add to `dK` and `dV` in a fixed order, so that the sums are deterministic on any
//! number of threads. FlashAttention's deterministic mode does the same with semaphores.
//!
//! Every task visits its keys in increasing order, and adds to a key only after all earlier tasks of its KV head have
//! passed that key. Tasks start in order, so the earliest unfinished one never waits.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

const FINISHED: usize = usize::MAX;

pub struct AccumulationOrder {
    /// For each task, the head index of the first key that it may still add to.
    next_keys: Vec<AtomicUsize>,
    /// Task `i` belongs to KV head `i % key_heads`.
    key_heads: usize,
}

impl AccumulationOrder {
    pub fn new(tasks: usize, key_heads: usize) -> Self {
        Self { next_keys: (0..tasks).map(|_| AtomicUsize::new(0)).collect(), key_heads }
    }

    pub fn progress_of(&self, task: usize) -> TaskProgress<'_> {
        TaskProgress { order: self, task, oldest_unfinished: task % self.key_heads }
    }
}

/// One task's place in an [`AccumulationOrder`]. Dropping it marks the task as finished, even after a panic.
pub struct TaskProgress<'a> {
    order: &'a AccumulationOrder,
    task: usize,
    /// The tasks of this KV head before this one are known to have finished.
    oldest_unfinished: usize,
}

impl TaskProgress<'_> {
    /// Tells later tasks that this one will add to no key before `key`.
    pub fn advance_to(&self, key: usize) {
        self.order.next_keys[self.task].store(key, Release);
    }

    /// Waits until all earlier tasks have passed `key`.
    pub fn wait_for(&mut self, key: usize) {
        let AccumulationOrder { next_keys, key_heads } = self.order;
        while self.oldest_unfinished < self.task && next_keys[self.oldest_unfinished].load(Acquire) == FINISHED {
            self.oldest_unfinished += key_heads;
        }
        for earlier in (self.oldest_unfinished..self.task).step_by(*key_heads) {
            while next_keys[earlier].load(Acquire) <= key {
                std::thread::yield_now();
            }
        }
    }
}

impl Drop for TaskProgress<'_> {
    fn drop(&mut self) {
        self.advance_to(FINISHED);
    }
}
