//! Queries NVIDIA's driver from a build that does not link to it.

use std::ffi::{c_int, c_uint};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

/// A driver that reports at least one GPU.
pub struct CudaDriver {
    /// The newest CUDA version that it supports, as 1000 × major + 10 × minor.
    version: c_int,
}

impl CudaDriver {
    /// Whether the driver is new enough for the CUDA build of rlhf.
    pub fn is_recent(&self) -> bool {
        self.version >= 13_000
    }
}

/// Returns the driver, or `None` if there is no driver or no GPU.
pub fn probe() -> Option<CudaDriver> {
    type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
    let mut version = 0;
    let mut gpus = 0;
    // SAFETY: these are the signatures in cuda.h, and the library is never unloaded.
    let succeeded = unsafe {
        std::mem::forget(Library::open(Some("libcuda.so.1"), RTLD_LAZY | RTLD_GLOBAL).ok()?);
        // Symbols are looked up among all loaded libraries, as the CUDA build would resolve them.
        let loaded = Library::this();
        loaded.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit").ok()?(0) == 0
            && loaded.get::<Query>(b"cuDriverGetVersion").ok()?(&raw mut version) == 0
            && loaded.get::<Query>(b"cuDeviceGetCount").ok()?(&raw mut gpus) == 0
    };
    (succeeded && gpus > 0).then_some(CudaDriver { version })
}
