//! Asks NVIDIA's driver what it has, in a build that does not link to it.

use std::ffi::{c_int, c_uint};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

/// A driver that shows at least one GPU.
pub struct Driver {
    /// Of the newest CUDA that it runs: 1000 × major + 10 × minor.
    version: c_int,
}

impl Driver {
    /// Whether the CUDA build starts with it.
    pub fn is_recent(&self) -> bool {
        self.version >= 13_000
    }
}

pub fn probe() -> Option<Driver> {
    type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
    let mut version = 0;
    let mut gpus = 0;
    // SAFETY: these are the signatures in cuda.h, and the library is never unloaded.
    let answers = unsafe {
        std::mem::forget(Library::open(Some("libcuda.so.1"), RTLD_LAZY | RTLD_GLOBAL).ok()?);
        // Among all that is loaded, as the CUDA build would find them.
        let all = Library::this();
        all.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit").ok()?(0) == 0
            && all.get::<Query>(b"cuDriverGetVersion").ok()?(&raw mut version) == 0
            && all.get::<Query>(b"cuDeviceGetCount").ok()?(&raw mut gpus) == 0
    };
    (answers && gpus > 0).then_some(Driver { version })
}
