//! The global allocator. Each micro-batch frees and allocates the same large buffers. An allocator that returned them
//! to the operating system would make every micro-batch pay for new, zeroed pages.

pub use mimalloc::MiMalloc as Allocator;

/// Tells [`Allocator`] never to return freed memory to the operating system. Call it first in `main`.
pub fn keep_freed_memory() {
    // SAFETY: this only stores a number in mimalloc's table of options.
    unsafe { libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_purge_delay, -1) }
}
