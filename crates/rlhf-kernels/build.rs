//! With the `cuda` feature, compiles the kernels in `cuda/` into one fatbin, which the crate embeds.

use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed=cuda");
    let image = Path::new(&std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("kernels.fatbin");
    if cfg!(clippy) {
        // Clippy needs the file to exist, but not the minute that it takes to compile.
        return std::fs::write(image, [0; 4]).expect("OUT_DIR is writable");
    }
    // The options are in a file, so that a machine without cargo can build the same image. The code for Ampere also
    // runs on Ada, and the driver compiles the PTX for anything newer than Hopper.
    let status = Command::new("nvcc")
        .args(["--options-file", "cuda/nvcc-options", "cuda/all.cu", "-o"])
        .arg(image)
        .status()
        .expect("the `cuda` feature needs nvcc on PATH; `scripts/cuda build` sets that up");
    assert!(status.success(), "nvcc could not compile cuda/all.cu");
}
