//! Counts of floating-point operations.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub struct Flops {
    linear: AtomicU64,
    useful: AtomicU64,
}

impl Flops {
    /// Those of the linear layers, so far.
    pub fn linear(&self) -> u64 {
        self.linear.load(Relaxed)
    }

    /// As MFU counts them: with attention, and without what is computed a second time to save memory.
    pub fn useful(&self) -> u64 {
        self.useful.load(Relaxed)
    }

    pub(crate) fn add_linear(&self, count: u64) {
        self.linear.fetch_add(count, Relaxed);
        self.useful.fetch_add(count, Relaxed);
    }

    pub(crate) fn add_attention(&self, count: u64) {
        self.useful.fetch_add(count, Relaxed);
    }

    pub(crate) fn repeat<T>(&self, work: impl FnOnce() -> T) -> T {
        let (before, result) = (self.useful(), work());
        self.useful.store(before, Relaxed);
        result
    }
}
