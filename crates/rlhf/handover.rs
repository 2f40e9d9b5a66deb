//! A binary that links to CUDA cannot start without a driver. So users run the CPU build, and on a machine with a GPU
//! that replaces itself with the `rlhf-cuda` beside it.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rlhf_kernels::{driver, gpu};
use rlhf_process::current_executable;

/// A hash of the sources that this binary was built from.
const SOURCES: &str = env!("RLHF_SOURCES");
/// The variable that passes that hash to the CUDA build, which refuses to run for another version.
const HANDED_OVER: &str = "RLHF_HANDED_OVER_BY";

/// It returns only if this process is to do the work.
pub fn to_cuda() -> Result<()> {
    let cuda = current_executable()?.with_file_name("rlhf-cuda");
    if gpu::HAS_CUDA {
        ensure!(
            std::env::var_os(HANDED_OVER).is_none_or(|sources| sources == SOURCES),
            "{} is of another version than the rlhf beside it; run scripts/install again, or delete it",
            cuda.display()
        );
        return Ok(());
    }
    // The second condition keeps a misnamed copy of this binary from starting itself for ever.
    if !cuda.exists() || cuda == current_executable()? || !driver::probe().is_some_and(|driver| driver.is_recent()) {
        return Ok(());
    }
    let error = Command::new(&cuda).arg0("rlhf").args(std::env::args_os().skip(1)).env(HANDED_OVER, SOURCES).exec();
    Err(error).with_context(|| format!("cannot start {}; run scripts/install again", cuda.display()))
}
