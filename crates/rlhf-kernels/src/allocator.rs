//! The reuse of tensors' memory. Each pass frees and allocates the same large buffers; an allocator that hands them
//! back to the system makes every pass pay for new, zeroed pages.

pub use mimalloc::MiMalloc as Allocator;

/// Tells [`Allocator`] never to hand freed memory back. Call it first in `main`.
pub fn keep_freed_memory() {
    // SAFETY: this only stores a number in mimalloc's table of options.
    unsafe { libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_purge_delay, -1) }
}
